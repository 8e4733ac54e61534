"""The way from a write to its launch, which is checked and traced once for each key and kept in the one cache."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from attn.backends.triton.common.availability import machine_refusals
from attn.cache._job import Destinations, Job, five_dimensional, relations_of, token_shape, without_expanded_heads
from attn.cache._job_checks import check_apart, check_job, written_and_read
from attn.core.bound import run, trace
from attn.core.kinds import UNREADABLE
from attn.core.lost_writes import raise_pending
from attn.core.prepared import CACHE, describer, remember, restore
from attn.core.target import target_of
from attn.core.torch_private import current_device, is_watched
from attn.ops.library import LIBRARY, plain

_describe = describer(Job)


def run_job(job: Job) -> None:
    key = None
    if not is_watched():
        try:  # noqa: SIM105 (`suppress` costs every call a microsecond)
            key = None if job.key.source.is_meta else _key_of(job)  # type: ignore[union-attr]
        except UNREADABLE:
            pass
    if key is not None:
        return _launch(job, key)
    check_job(job)
    query, keys, values = map(five_dimensional, _narrowed(job)[:3])
    torch.ops.attn.write_kv(*query, *keys, *values, *job.places, *job.rotation)


@functools.cache
def has_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and not any(machine_refusals(target_of(device)))


def _key_of(job: Job) -> tuple[Any, ...]:
    return "write", _describe(*job), relations_of(job)


def _launch(job: Any, key: tuple[Any, ...]) -> None:
    launch = CACHE.get(key)
    if launch is None:
        check_job(job)
        launch = remember(key, _prepare(key[1]))
    raise_pending()
    tokens = job.key.source
    if tokens.is_cuda and tokens.get_device() != current_device():
        with torch.cuda.device(tokens.device):
            launch(*job)
    else:
        launch(*job)


def _prepare(classes: tuple[Hashable, ...]) -> Callable[..., None]:
    return trace(lambda: _write(_narrowed(restore(Job, classes))), Job._fields)


def _narrowed(job: Job) -> Job:
    return job._replace(key=without_expanded_heads(job.key), value=without_expanded_heads(job.value))


def _write(job: Any) -> None:
    if 0 in token_shape(job.key.source):
        return
    written, read = written_and_read(job)
    run(check_apart, [*written, *read], tuple(written.values()), tuple(read.values()))
    # The kernel writes behind autograd's back. This lets it notice if it had saved the old contents.
    run(torch.autograd.graph.increment_version, tuple(written.values()))
    places = Destinations(*map(_contiguous, job.places))
    rotation = job.rotation._replace(frequencies=_contiguous(job.rotation.frequencies))
    job = Job._make([*map(five_dimensional, job[:3]), places, rotation])
    if has_kernel(job.key.source.device):
        from attn.cache import _kernel

        _kernel.write(job)
    else:
        from attn.cache import _torch

        run(_torch.write, job)


def _contiguous(table: Any) -> Any:
    if table is None or table.shape[0] == 1 or table.stride(0) == 1:
        return table
    copy = table.new_empty(*table.shape)
    run(Tensor.copy_, copy, table)
    return copy


def _write_op(*flat: Any) -> None:
    with torch.no_grad():
        fields = iter(plain(flat))
        job = Job._make(kind(*(next(fields) for _ in kind._fields)) for kind in Job.__annotations__.values())
        _launch(job, _key_of(job))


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
