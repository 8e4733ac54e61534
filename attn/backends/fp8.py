"""Entries for `precision=`, each made of another entry's refusals and the kernels that quantize and attend."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

from attn.backends.base import Fp8Kernels, Implementation, Refusal, Spec, no_refusals
from attn.core import blockscaled


def quantizing_first(
    plain: Implementation,
    name: str,
    kernels: Fp8Kernels,
    own_refusals: Callable[[Spec], Iterable[Refusal]] = no_refusals,
) -> Implementation:
    def refusals(spec: Spec) -> Iterator[Refusal]:
        yield from _shared_refusals(spec)
        yield from own_refusals(spec)
        yield from plain.refusals(spec)

    def prepare(spec: Spec) -> None:
        assert spec.precision is not None
        _, key, value, mask = spec.problem[:4]
        blocks = blockscaled.empty_key_blocks(key, value, mask, spec.precision)
        kernels.quantize_keys(spec.problem, blocks)
        kernels.attend(spec.problem, None, blocks, spec.outputs)

    return dataclasses.replace(plain, name=name, prepare=prepare, refusals=refusals, fp8=kernels)


def _shared_refusals(spec: Spec) -> Iterator[Refusal]:
    problem, mask = spec.problem, spec.problem.mask
    for width in dict.fromkeys((problem.query.shape[-1], spec.outputs.out.shape[-1])):
        if width not in blockscaled.HEAD_DIMS:
            yield Refusal(f"precision={spec.precision!r} takes head dimensions {blockscaled.HEAD_DIMS}, not {width}")
    unserved = {
        "a tensor bias": bool(mask.dense_terms),
        "a FunctionMask or a BlockSparseMask": mask.by_blocks,
        "a score_mod": problem.score_mod is not None,
        "ALiBi": mask.slopes is not None,
        "dropout": problem.dropout is not None,
        "a QuantizedKV": problem.quantized,
        "paged keys": mask.paged,
        "sequences that may share keys": mask.keys_overlap and not mask.paged,
    }
    yield from (Refusal(f"precision={spec.precision!r} does not take {what}") for what, met in unserved.items() if met)
