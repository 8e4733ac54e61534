"""Writes that cannot land, where only a GPU knows: it leaves a note in the host's memory, and a later call raises.

The notes are the bytes of one pinned word, which is never freed, so a CUDA graph can keep its address.
"""

import ctypes
import enum
import threading

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attn.core.torch_private import storage_at


class Cause(enum.IntEnum):
    """Its byte of the word. Byte 0 takes the notes that say nothing."""

    SLOT = 1
    SHARED_SLOT = 2
    LENGTH = 3
    SCALE = 4
    NAN = 5
    NOT_APPENDED = 6
    RANGE = 7


MESSAGES = {
    Cause.SLOT: "a slot lies outside the cache and is not the -1 of padding, or is that of a step that has ended",
    Cause.SHARED_SLOT: "two tokens have the same slot: give padding the slot -1",
    Cause.LENGTH: "a sequence's key length must count its new tokens and fit in its padding",
    Cause.SCALE: "a fixed scale is zero or not finite, so it cannot hold the values: calibrate on real tokens",
    Cause.NAN: "a token holds NaN, which integer codes under a fixed scale cannot store",
    Cause.RANGE: "a token's values need a scale or shift past the range of its dtype, as int4 does beyond 65504",
    Cause.NOT_APPENDED: (
        "a sequence has tokens that were reserved but not appended in every layer: "
        "after a failed forward pass, truncate() it to its earlier length"
    ),
}

_notes: Tensor | None = None
_word = ctypes.c_uint64()
_lock = threading.Lock()


def raise_pending() -> None:
    """Raises ValueError, once, for the writes that a GPU has found it could not make. It never waits."""
    if not is_dynamo_compiling() and _word.value > 1:
        noted = (ctypes.c_uint8 * 8).from_buffer(_word)
        causes = [cause for cause in Cause if noted[cause]]
        for cause in causes:
            noted[cause] = 0
        if causes:  # or another thread has taken them
            raise ValueError(f"an earlier write to a KV cache was lost: {'; '.join(map(MESSAGES.__getitem__, causes))}")


def notes() -> Tensor:
    """uint8 [8], where a kernel on any GPU stores a 1 at the index of a `Cause`."""
    global _notes, _word
    if _notes is None:
        with _lock:
            if _notes is None:
                made = torch.zeros(8, dtype=torch.uint8, device="cpu", pin_memory=torch.cuda.is_available())
                _word, _notes = ctypes.c_uint64.from_address(made.data_ptr()), made
    return _notes


def report(cause: Cause, lost: Tensor) -> None:
    """If any of `lost` is true, raises ValueError: at once, or from a later call if it is on a GPU."""
    if lost.is_cuda:
        _note(cause, lost)
    elif not lost.is_meta and lost.any():
        raise ValueError(MESSAGES[cause])


def _note(cause: Cause, lost: Tensor) -> None:
    """A GPU reaches pinned memory at the host's own address. A copy would not do: it would erase earlier notes."""
    storage = storage_at(notes().data_ptr(), lost.device, 8)
    lost.new_empty(0, dtype=torch.uint8).set_(storage).index_fill_(0, lost.any().view(1) * int(cause), 1)
