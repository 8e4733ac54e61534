"""The way from a checked write to the kernel or its twin in PyTorch, whichever serves the device."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from attn.backends.triton.common.availability import machine_refusals
from attn.cache._job import Destinations, Job, Transfer
from attn.core.kinds import any_lazy
from attn.core.lost_writes import raise_pending
from attn.core.overlap import overlaps, overlaps_itself
from attn.core.target import target_of
from attn.core.torch_private import is_watched
from attn.ops.library import LIBRARY


def run(job: Job) -> None:
    assert job.key.source is not None
    flat = *job.query, *job.key, *job.value, *job.places, *job.rotation
    if is_watched() or job.key.source.is_meta or any_lazy([each for each in flat if isinstance(each, Tensor)]):
        torch.ops.attn.write_kv(*flat)
    else:
        _execute(job, job.key.source)


@functools.cache
def has_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and not any(machine_refusals(target_of(device)))


def _execute(job: Job, key: Tensor) -> None:
    raise_pending()
    if key.shape[0] == 0 or key.shape[1] == 0:
        return
    _claim(job)
    if has_kernel(key.device):
        from attn.cache import _kernel

        with torch.cuda.device(key.get_device()):
            _kernel.write(job)
    else:
        from attn.cache import _torch

        _torch.write(job)


def _claim(job: Job) -> None:
    """Checks what only real tensors can tell."""
    _check_apart(job)
    transfers = job.query, job.key, job.value
    # The kernel writes behind autograd's back. This lets it notice if it had saved the old contents.
    torch.autograd.graph.increment_version([each.target for each in transfers if each.target is not None])


def _check_apart(job: Job) -> None:
    """Programs run in any order, so none may write what another reads or writes."""
    written = {"out": job.query.target, "key_cache": job.key.target, "value_cache": job.value.target}
    read = {"key": job.key.source, "value": job.value.source, "rope.frequencies": job.rotation.frequencies}
    read |= job.places._asdict()
    if not _is_in_place(job.query):
        read["query"] = job.query.source
    for name, transfer in (("key_cache", job.key), ("value_cache", job.value)):
        coefficients = {f"the scale of {name}": transfer.scale, f"the shift of {name}": transfer.shift}
        (written if transfer.fitted else read).update(coefficients)

    named = [(name, tensor) for name, tensor in (written | read).items() if tensor is not None]
    for (name, tensor), (other_name, other) in itertools.combinations_with_replacement(named, 2):
        if name in written and (overlaps_itself(tensor) if name == other_name else overlaps(tensor, other)):
            sharer = "itself" if name == other_name else other_name
            raise ValueError(f"{name} is written to, so it must not share memory with {sharer}")


def _is_in_place(query: Transfer) -> bool:
    source, target = query[:2]
    if source is None or target is None or (source.data_ptr(), source.dtype) != (target.data_ptr(), target.dtype):
        return False
    return all(size == 1 or a == b for size, a, b in zip(source.shape, source.stride(), target.stride(), strict=True))


def _write_op(*flat: Any) -> None:
    fields = iter(flat)
    records: list[Any] = [kind(*(next(fields) for _ in kind._fields)) for kind in Job.__annotations__.values()]
    job = Job(*records)
    assert job.key.source is not None
    _execute(job, job.key.source)


def _schema() -> str:
    transfers = [
        f"Tensor? {name}, Tensor({name}0!)? {name}_target, Tensor({name}1!)? {name}_scale, "
        f"Tensor({name}2!)? {name}_shift, bool {name}_fitted"
        for name in "qkv"
    ]
    places = [f"Tensor? {name}" for name in Destinations._fields]
    rotation = "Tensor? frequencies, bool interleaved, SymInt first_feature, float magnitude"
    return f"write_kv({', '.join([*transfers, *places, rotation])}) -> ()"


LIBRARY.define(_schema())
LIBRARY.impl("write_kv", _write_op, "CompositeExplicitAutograd")
torch.library.register_fake("attn::write_kv", lambda *flat: None, lib=LIBRARY)
