"""Chooses the backend for each pass: the first in priority order that has nothing against the call."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Literal, NamedTuple, cast

from attn.backends import cuda as cuda_tiled
from attn.backends import fp8 as eight_bit
from attn.backends import reference
from attn.backends.base import Backend, Refusal
from attn.backends.triton import decode as split_k
from attn.backends.triton import rocm_qr
from attn.backends.triton import tiled as triton_tiled
from attn.core.facts import Facts
from attn.core.problem import Outputs, Problem

Pass = Literal["forward", "backward"]

PRIORITY: list[Backend] = [
    split_k,
    cuda_tiled,
    rocm_qr,
    triton_tiled,
    reference,
]

_warned: set[tuple[str, str | None]] = set()
_recordings: list[list[tuple[Pass, str]]] = []


def backend_named(name: str) -> Backend:
    for backend in PRIORITY:
        if name == backend.NAME:
            return backend
    raise ValueError(f"op must name one of the backends {[backend.NAME for backend in PRIORITY]}, not {name!r}")


def refusals(backend: Backend, direction: Pass, facts: Facts, *, forced: bool = False) -> list[Refusal]:
    """What keeps `backend` from this pass. Forcing it overrules only its reservations."""
    # Asking about a package imports it, which is slow, and needless if the backend would refuse anyway.
    if facts.target.is_gpu and (unfit := refusals_if_installed(backend, direction, facts, forced=forced)):
        return unfit
    return _refusals(backend, direction, facts, forced)


def refusals_if_installed(backend: Backend, direction: Pass, facts: Facts, *, forced: bool = False) -> list[Refusal]:
    """Imports nothing: a GPU's packages are taken to be in order."""
    if facts.target.is_gpu:
        facts = facts._replace(target=facts.target._replace(here=False))
    return _refusals(backend, direction, facts, forced)


def _refusals(backend: Backend, direction: Pass, facts: Facts, forced: bool) -> list[Refusal]:
    found = list(backend.machine_refusals(facts.target))
    if direction == "backward" and facts.quantized:
        found.append(Refusal("a QuantizedKV has no gradients"))
    if facts.precision is not None and direction == "backward":
        found.append(Refusal(f"precision={facts.precision!r} has no gradients"))
    elif facts.precision is not None:
        found += eight_bit.refusals(backend, facts, forced)
    if direction == "forward" and facts.batch_invariant and not getattr(backend, "BATCH_INVARIANT", False):
        found.append(Refusal("does not promise batch invariance"))
    # Looks past what can be mended, so that nobody is told to mend a backend that would still refuse.
    if _mendable(found):
        found += backend.forward_refusals(facts) if direction == "forward" else backend.backward_refusals(facts)
    if _mendable(found) and not forced:
        found += backend.reservations(facts)
    return found


@functools.lru_cache(maxsize=1024)
def choose(direction: Pass, facts: Facts, forced: str | None) -> Backend:
    if forced is not None:
        backend = backend_named(forced)
        if reasons := refusals(backend, direction, facts, forced=True):
            raise ValueError(f"op={forced!r} cannot run this {direction} pass: {describe(reasons)}")
        return backend

    refused: dict[str, list[Refusal]] = {}
    for backend in PRIORITY:
        if reasons := refusals(backend, direction, facts):
            refused[backend.NAME] = reasons
        else:
            _warn_of_mendable(refused, backend)
            return backend
    lines = "".join(f"\n  {name}: {describe(reasons)}" for name, reasons in refused.items())
    raise NotImplementedError(f"no backend can run this {direction} pass:{lines}")


def describe(reasons: list[Refusal]) -> str:
    return "; ".join(map(str, reasons))


def _mendable(reasons: list[Refusal]) -> bool:
    return all(reason.mend for reason in reasons)


def _warn_of_mendable(refused: dict[str, list[Refusal]], chosen: Backend) -> None:
    for name, reasons in refused.items():
        mends = {(name, reason.mend) for reason in reasons}
        if _mendable(reasons) and not mends <= _warned:
            _warned.update(mends)
            warnings.warn(f"attn is using {chosen.NAME}, not the faster {name}: {describe(reasons)}", stacklevel=2)


def backend_to_run(direction: Pass, facts: Facts, forced: str | None) -> Backend:
    if facts.precision is not None and direction == "forward":
        return cast(Backend, eight_bit.QuantizingFirst(eight_bit_kernels(facts, forced), facts.precision))
    backend = choose(direction, facts, forced)
    _record(direction, backend)
    if facts.packed and direction == "forward" and forced is None and _is_mixed(backend.NAME, facts):
        return cast(Backend, _BesideSplitK(backend))
    return backend


def eight_bit_kernels(facts: Facts, forced: str | None) -> eight_bit.EightBitKernels:
    backend = choose("forward", facts, forced)
    _record("forward", backend)
    kernels = eight_bit.kernels_of(backend)
    assert kernels is not None
    return kernels


class _BesideSplitK(NamedTuple):
    """The forward pass of a batch that may hold decodes among its prefills."""

    tiled: Backend

    def forward(self, problem: Problem, outputs: Outputs) -> None:
        if problem.sequences == 1 and not problem.batch_invariant:
            self.tiled.forward(problem, outputs)
        else:
            _record("forward", split_k)
            split_k.forward_beside(self.tiled, problem, outputs)


@functools.lru_cache(maxsize=1024)
def _is_mixed(chosen: str, facts: Facts) -> bool:
    if chosen == split_k.NAME or not split_k.may_be_mixed(facts):
        return False
    return not refusals(split_k, "forward", facts, forced=True)


def is_recording() -> bool:
    return bool(_recordings)


def _record(direction: Pass, backend: Backend) -> None:
    for launches in _recordings:
        launches.append((direction, backend.NAME))


@contextlib.contextmanager
def recording() -> Iterator[list[tuple[Pass, str]]]:
    """Lists (pass, backend name) for each launch in the block, from any thread: autograd runs its own."""
    launches: list[tuple[Pass, str]] = []
    _recordings.append(launches)
    try:
        yield launches
    finally:
        _recordings[:] = [other for other in _recordings if other is not launches]
