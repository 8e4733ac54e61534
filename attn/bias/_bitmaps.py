"""Evaluates a rule into `MaskSpec.rule_blocks` and `rule_bitmaps`, a strip at a time.

Scores first become words, int64 [..., RULE_BLOCK]: for each block, the bits of each of its rows.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from attn.bias._checks import MaskError
from attn.core.arithmetic import ceil_div
from attn.core.mask import FULL, HIDDEN, RULE_BLOCK
from attn.core.torch_private import are_transforms_active, hides_values
from attn.scores.vectorize import on_grid

STRIP = 1 << 12  # blocks that a rule sees at once: each int64 that it makes of their scores takes 128 MiB
WHOLE = 1 << 14  # up to here it sees them all, since the host would take longer over strips than the device
BAND = 1 << 16  # blocks that are sorted at once
SHORT = 16  # rows of blocks that go to a rule unflattened, or a test for dense masks would find a square tensor
MAX_BITMAPS = 1 << 18  # of 1 KiB each
MAX_BLOCKS = 1 << 28

Shape = tuple[int, ...]  # of the blocks: sequences, heads, query blocks, key blocks
Box = tuple[slice, ...]  # some of them
_Words = Callable[[Box], Tensor]
_LOW_BITS_TO_TOP_BYTE = 0x0102040810204080


def evaluated(
    rule: Callable[..., Any], batch: int, heads: int, queries: int, keys: int, device: torch.device, unread: set[int]
) -> tuple[Tensor, Tensor]:
    """`unread` keeps only the places of arguments that the rule does not read."""
    shape = batch, heads, ceil_div(queries, RULE_BLOCK), ceil_div(keys, RULE_BLOCK)
    _check_size(shape, device)

    def words(box: Box) -> Tensor:
        b, h = [_indices(cut, device) for cut in box[:2]]
        i, j = _positions(box[2], queries, device), _positions(box[3], keys, device)
        seen = on_grid(rule, b, h, i.view(-1, RULE_BLOCK).squeeze(0) if shape[2] <= SHORT else i, j, unread=unread)
        sizes = [cut.stop - cut.start for cut in box]
        return _packed(seen.reshape(*sizes[:3], RULE_BLOCK, -1)).transpose(3, 4)

    return _stored(words, shape, device)


def _indices(cut: slice, device: torch.device) -> Tensor:
    """One alone is 0-d, which spares a level of vmap."""
    if cut.stop - cut.start == 1:
        return torch.full((), cut.start, dtype=torch.int64, device=device)
    return torch.arange(cut.start, cut.stop, device=device)


def _positions(blocks: slice, length: int, device: torch.device) -> Tensor:
    """The last is repeated to the end of its block, which leaves a full block full."""
    return torch.arange(blocks.start * RULE_BLOCK, blocks.stop * RULE_BLOCK, device=device).clamp_max_(length - 1)


def intersected(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Of the blocks that both cover."""
    rows, columns = min(first[0].shape[2], second[0].shape[2]), min(first[0].shape[3], second[0].shape[3])
    own, other = torch.broadcast_tensors(first[0][..., :rows, :columns], second[0][..., :rows, :columns])
    _check_size(tuple(own.shape), own.device)
    return _stored(lambda box: first[1][:, 0][own[box]] & second[1][:, 0][other[box]], tuple(own.shape), own.device)


def is_seen(blocks: Tensor, bitmaps: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    words = bitmaps[blocks[b, h, i // RULE_BLOCK, j // RULE_BLOCK], 0, i % RULE_BLOCK]
    return ((words >> (j % RULE_BLOCK)) & 1).bool()


def can_wait(device: torch.device) -> bool:
    """Whether the host may read values, as it must to find equal blocks."""
    if hides_values() or device.type == "meta":
        return False
    return device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def _check_size(shape: Shape, device: torch.device) -> None:
    count = math.prod(shape)
    if count > MAX_BLOCKS:
        raise MaskError(
            f"a FunctionMask may have {MAX_BLOCKS} blocks of 64 x 64, over all its batch and heads, not {count}"
        )
    if count > MAX_BITMAPS and not can_wait(device):
        raise MaskError(
            f"a FunctionMask that is made under torch.compile, a transform or a CUDA graph keeps every score, and may "
            f"have {MAX_BITMAPS} blocks of 64 x 64, not {count}: make it outside"
        )


def _stored(words_of: _Words, shape: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    if not math.prod(shape):
        return torch.zeros(shape, dtype=torch.int32, device=device), _with_transposes(_hidden_and_full(device))
    if not can_wait(device):
        words = words_of(tuple([slice(0, size) for size in shape])).flatten(0, 3)
        own = torch.arange(2, 2 + words.shape[0], device=device)
        blocks = torch.where((words == 0).all(1), HIDDEN, torch.where((words == -1).all(1), FULL, own))
        return blocks.int().view(shape), _with_transposes(torch.cat([_hidden_and_full(device), words]))

    # The device idles until the rule starts, and after the last wait. So the host does all that it can between them.
    bands = _bands(words_of(box).flatten(0, 3) for box in _boxes(shape))
    bands = itertools.chain([next(bands)], bands)
    distinct, blocks = _hidden_and_full(device), torch.empty(shape, dtype=torch.int32, device=device)
    columns = torch.arange(RULE_BLOCK, device=device)
    done, rows = 0, columns[:, None]
    for words in bands:
        distinct = _extended(distinct, words, blocks.view(-1)[done : done + len(words)])
        done += len(words)
    parts = distinct.split(STRIP) if len(distinct) > STRIP else [distinct]
    return blocks, _joined([torch.stack([part, _transposed(part, rows, columns)], 1) for part in parts])


def _hidden_and_full(device: torch.device) -> Tensor:
    return torch.arange(0, -2, -1, device=device)[:, None].expand(2, RULE_BLOCK)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _boxes(shape: Shape) -> Iterator[Box]:
    """In the order of memory."""
    most = WHOLE if math.prod(shape) <= WHOLE else STRIP
    steps = [max(most // math.prod(shape[dim + 1 :]), 1) for dim in range(len(shape))]
    pairs = zip(shape, steps, strict=True)
    cuts = [[slice(at, min(at + step, size)) for at in range(0, size, step)] for size, step in pairs]
    return itertools.product(*cuts)


def _bands(strips: Iterable[Tensor]) -> Iterator[Tensor]:
    strips = iter(strips)
    while band := list(itertools.islice(strips, max(BAND // STRIP, 1))):
        yield _joined(band)


def _extended(distinct: Tensor, words: Tensor, places: Tensor) -> Tensor:
    """`distinct` with the blocks of `words` that it lacks at its end. Writes the place of each block to `places`.

    Each block is compared with the first that has its hash. A collision only wastes room.
    """
    known, words = len(distinct), torch.cat([distinct, words])
    weights = torch.arange(1, 2 * RULE_BLOCK, 2, device=words.device) * 0x2545F4914F6CDD1D
    mixed = words * weights
    # 32 bits take a radix sort half as many passes.
    hashes = mixed.bitwise_xor_(mixed >> 29).mul_(weights).view(torch.int32).sum(1, dtype=torch.int32)
    del mixed
    ordered, order = hashes.sort(stable=True)
    first = order[torch.searchsorted(ordered, hashes)]
    leads = (first == torch.arange(len(first), device=words.device)) | (words != words[first]).any(1)
    own = leads.cumsum(0, dtype=torch.int32) - 1
    torch.where(leads[known:], own[known:], own[first[known:]], out=places)
    distinct = words[leads]  # the one wait for the device
    if len(distinct) > MAX_BITMAPS:
        raise MaskError(
            f"the rule has more than {MAX_BITMAPS} different partly hidden blocks of 64 x 64, which would take over "
            f"{MAX_BITMAPS >> 10} MiB: give a pattern with so little order as a bool tensor"
        )
    return distinct


def _packed(seen: Tensor) -> Tensor:
    """Bools along the last dimension, as the bits of int64 words. One product gathers eight of them."""
    if are_transforms_active():  # in torch 2.11, vmap cannot view a tensor as another dtype
        return (seen.unflatten(-1, (-1, RULE_BLOCK)) * _bits(seen.device)).sum(-1)
    products = seen.contiguous().view(torch.uint8).view(torch.int64) * _LOW_BITS_TO_TOP_BYTE
    return products.view(torch.uint8)[..., 7::8].contiguous().view(torch.int64)


def _transposed(words: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """In few calls, but with a word for each score. `rows` and `columns` count along the result's."""
    return ((words.unsqueeze(1) >> rows).bitwise_and_(1) << columns).sum(2)


def _with_transposes(words: Tensor) -> Tensor:
    """With a byte for each score."""
    if are_transforms_active():
        seen = (words[..., None] & _bits(words.device)) != 0
    else:
        bytes_of_rows = words.contiguous().view(torch.uint8)[..., None]
        seen = (bytes_of_rows >> torch.arange(8, dtype=torch.uint8, device=words.device)) & 1
    return torch.stack([words, _packed(seen.flatten(1).unflatten(1, (RULE_BLOCK, -1)).mT)[..., 0]], 1)


def _bits(device: torch.device) -> Tensor:
    return 1 << torch.arange(RULE_BLOCK, device=device)
