"""Chooses the implementation of each pass: the first in priority order that has nothing against its spec."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

from attn.backends import cuda, decoding, reference
from attn.backends.base import Direction, Implementation, Refusal, Spec
from attn.backends.triton import decode, rocm_qr, tiled, topk
from attn.core.target import Target

DECODERS = (cuda.DECODE, cuda.WIDE_DECODE, decode.DECODE)


def _beside_decoding(prefill: Implementation) -> Implementation:
    """For a batch that may hold decodes among its prefills. Only the device knows which are which."""

    def decodes_of(spec: Spec) -> Spec:
        return spec._replace(problem=spec.problem._replace(most_queries=decoding.FEW_QUERIES), op=decoding.BACKEND)

    def parts(spec: Spec) -> list[Implementation]:
        decoder = next((each for each in DECODERS if not refusals(each, decodes_of(spec))), None)
        return [prefill] if decoder is None else [prefill, decoder]

    def own_refusals(spec: Spec) -> Iterator[Refusal]:
        alone = spec.problem.sequences == 1 and not spec.problem.batch_invariant
        if spec.op is not None or alone or not decoding.may_be_mixed(spec) or len(parts(spec)) == 1:
            yield Refusal("is for a packed batch that may mix prefills with decodes")
        yield from prefill.refusals(spec)

    def prepare(spec: Spec) -> None:
        prefill.prepare(spec._replace(problem=spec.problem._replace(spare_queries=decoding.FEW_QUERIES)))
        parts(spec)[1].prepare(decodes_of(spec))

    name = f"{prefill.name}_mixed"
    return dataclasses.replace(prefill, name=name, refusals=own_refusals, prepare=prepare, parts=parts)


PRIORITY: list[Implementation] = [
    *DECODERS,
    cuda.FP8,
    cuda.TOPK,
    _beside_decoding(cuda.TILED),
    cuda.TILED,
    _beside_decoding(cuda.TILED_SM80),
    cuda.TILED_SM80,
    _beside_decoding(rocm_qr.QR_PREFETCH),
    rocm_qr.QR_PREFETCH,
    topk.TOPK,
    tiled.TANGENT,
    _beside_decoding(tiled.TILED),
    tiled.TILED,
    reference.TOPK_TANGENT,
    reference.TANGENT,
    reference.FP8,
    reference.TOPK,
    reference.REFERENCE,
]

_warned: set[tuple[str, str | None]] = set()


def backend_names() -> list[str]:
    return list(dict.fromkeys(each.backend for each in PRIORITY))


def built_for(target: Target) -> list[Implementation]:
    return [each for each in PRIORITY if each.built_for(target)]


def candidates(spec: Spec) -> list[Implementation]:
    """Each backend's implementations of this pass at this precision, and its gathering ones under a `TopKMask`.

    The last of a backend is its most general.
    """
    entries = built_for(spec.target)
    with_fp8 = {each.backend for each in entries if each.fp8 is not None and spec.precision is not None}
    of_pass = [each for each in entries if each.forward_mode == (spec.direction == "tangent")]
    fitting = [each for each in of_pass if (each.fp8 is not None) == (each.backend in with_fp8)]
    gathering = {each.backend for each in fitting if each.gathers and spec.problem.mask.indices is not None}
    return [each for each in fitting if each.gathers == (each.backend in gathering)]


def refusals(implementation: Implementation, spec: Spec) -> list[Refusal]:
    # Asking about a package imports it, which is slow, and needless if the implementation would refuse anyway.
    if spec.target.is_gpu and (unfit := refusals_if_installed(implementation, spec)):
        return unfit
    return _refusals(implementation, spec)


def refusals_if_installed(implementation: Implementation, spec: Spec) -> list[Refusal]:
    """Imports nothing: a GPU's packages are taken to be in order."""
    if spec.target.is_gpu:
        spec = spec._replace(target=spec.target._replace(here=False))
    return _refusals(implementation, spec)


def _refusals(implementation: Implementation, spec: Spec) -> list[Refusal]:
    found, backward = list(implementation.machine_refusals(spec.target)), spec.direction == "backward"
    if backward and spec.problem.quantized:
        found.append(Refusal("a QuantizedKV has no gradients"))
    if backward and spec.precision is not None:
        found.append(Refusal(f"precision={spec.precision!r} has no gradients"))
    elif spec.precision is not None and implementation.fp8 is None:
        found.append(Refusal(f"has no kernel for precision={spec.precision!r}"))
    if not backward and spec.problem.batch_invariant and not implementation.batch_invariant:
        found.append(Refusal("does not promise batch invariance"))
    if (spec.problem.mask.indices is not None) != implementation.gathers:
        found.append(Refusal("is for a TopKMask" if implementation.gathers else "does not take a TopKMask"))
    if spec.problem.mask.by_blocks and not implementation.block_masks:
        found.append(Refusal("does not take a FunctionMask or a BlockSparseMask"))
    if (score_mod := spec.problem.score_mod) is not None:
        if not implementation.score_mod:
            found.append(Refusal("does not take a score_mod"))
        elif score_mod.expression.beyond_kernels and implementation.backend != "reference":
            found.append(Refusal("cannot compile this score_mod"))
    # Looks past what can be mended, so that nobody is told to mend a backend that would still refuse.
    if _mendable(found):
        found += implementation.refusals(spec)
    if _mendable(found) and spec.op != implementation.backend:
        found += implementation.reservations(spec)
    return found


def choose(spec: Spec) -> Implementation:
    refused: dict[str, list[Refusal]] = {}
    for implementation in candidates(spec):
        if spec.op not in (None, implementation.backend):
            continue
        if reasons := refusals(implementation, spec):
            refused[implementation.backend] = reasons
        else:
            _warn_of_mendable(refused, implementation.backend)
            return implementation
    if spec.op is not None:
        raise ValueError(f"op={spec.op!r} cannot run this {spec.direction} pass: {describe(refused[spec.op])}")
    lines = "".join(f"\n  {name}: {describe(reasons)}" for name, reasons in refused.items())
    raise NotImplementedError(f"no backend can run this {spec.direction} pass:{lines}")


def describe(reasons: list[Refusal]) -> str:
    return "; ".join(map(str, reasons))


def _mendable(reasons: list[Refusal]) -> bool:
    return all(reason.mend for reason in reasons)


def _warn_of_mendable(refused: dict[str, list[Refusal]], chosen: str) -> None:
    for name, reasons in refused.items():
        mends = {(name, reason.mend) for reason in reasons}
        if name != chosen and _mendable(reasons) and not mends <= _warned:
            _warned.update(mends)
            warnings.warn(f"attn is using {chosen}, not the faster {name}: {describe(reasons)}", stacklevel=2)


class Launch(tuple[Direction, str]):
    """(pass, backend), with the name of the implementation beside them."""

    implementation: str


def launches_of(implementation: Implementation, spec: Spec) -> list[Launch]:
    launches = []
    for part in implementation.parts(spec) if implementation.parts else [implementation]:
        launches.append(Launch((spec.direction, part.backend)))
        launches[-1].implementation = part.name
    return launches


recordings: list[list[Launch]] = []


@contextlib.contextmanager
def recording(into: Any = None) -> Iterator[list[Launch]]:
    """Lists each launch in the block, from any thread: autograd runs its own."""
    launches: list[Launch] = [] if into is None else into
    recordings.append(launches)
    try:
        yield launches
    finally:
        recordings[:] = [other for other in recordings if other is not launches]
