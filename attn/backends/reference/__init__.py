"""Attention block by block in plain PyTorch: every feature, on any device, in memory linear in length.

It is the one backend that reads a mask's tables on the host, so a call with tables waits for its device. Nothing in it
is prepared: each pass is one step, on real tensors.
"""

import dataclasses
from collections.abc import Iterator

from attn.backends.base import Implementation, Refusal, Spec
from attn.backends.fp8 import quantizing_first
from attn.backends.reference import formulas, fp8, passes, topk
from attn.core.bound import run


def _prepare(spec: Spec) -> None:
    steps = passes if spec.problem.mask.indices is None else topk
    if spec.direction == "forward":
        run(steps.forward, spec.problem, spec.outputs)
    else:
        run(steps.backward, spec.problem, spec.outputs, spec.output_gradients, spec.gradients)


def _prepare_tangent(spec: Spec) -> None:
    run(formulas.tangents, spec.problem, spec.tangents, spec.output_tangents)


def _fp8_refusals(spec: Spec) -> Iterator[Refusal]:
    if spec.target.platform == "mps":
        yield Refusal("mps has no 8-bit floats")
    elif spec.target.platform != "cpu" and spec.op is None:
        yield Refusal("only emulates 8-bit products, slowly: on a GPU it must be asked for with op='reference'")


REFERENCE = Implementation(
    backend="reference", name="reference", prepare=_prepare, batch_invariant=True, block_masks=True, score_mod=True
)
TOPK = Implementation(backend="reference", name="reference_topk", prepare=_prepare, batch_invariant=True, gathers=True)
FP8 = quantizing_first(REFERENCE, "reference_fp8", fp8, _fp8_refusals)
TANGENT = dataclasses.replace(REFERENCE, name="reference_tangent", prepare=_prepare_tangent, forward_mode=True)
TOPK_TANGENT = dataclasses.replace(TANGENT, name="reference_topk_tangent", gathers=True)
