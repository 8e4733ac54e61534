"""A Triton forward pass for AMD GPUs: Q stays in registers, and the next K is prefetched under the softmax."""

from collections.abc import Iterator

import torch

from attn.backends.base import Implementation, Refusal, Spec
from attn.backends.triton import tiled
from attn.backends.triton.common import availability

DTYPES = (torch.float16, torch.bfloat16)
SMALL_HEAD_DIM = 64


def _refusals(spec: Spec) -> Iterator[Refusal]:
    problem = spec.problem
    if spec.direction == "backward":
        yield Refusal("has no backward pass, so training takes op=('rocm_qr', None)")
        return
    if problem.query.dtype in DTYPES:
        yield from tiled.refusals(spec)
    else:
        yield Refusal(f"takes float16 and bfloat16, not {problem.query.dtype}")
    if problem.dropout is not None:
        yield Refusal("has no dropout")
    if problem.mask.paged:
        yield Refusal("does not read paged keys")
    if problem.quantized:
        yield Refusal("does not read quantized keys or values")


def _reservations(spec: Spec) -> Iterator[Refusal]:
    if spec.target.platform != "rocm":
        yield Refusal(f"is laid out for AMD GPUs, not {spec.target}")
    widest = max(spec.problem.query.shape[-1], spec.outputs.out.shape[-1])
    if widest <= SMALL_HEAD_DIM:
        yield Refusal(f"is meant for head dimensions above {SMALL_HEAD_DIM}, not {widest}")


def _prepare(spec: Spec) -> None:
    from attn.backends.triton.rocm_qr.kernel import compute_output

    compute_output(spec.problem, spec.outputs)


QR_PREFETCH = Implementation(
    backend="rocm_qr",
    name="rocm_qr",
    prepare=_prepare,
    machine_refusals=availability.machine_refusals,
    refusals=_refusals,
    reservations=_reservations,
)
