"""Portable Triton kernels with every mask and feature, forward and backward."""

import dataclasses
from collections.abc import Iterator

import torch

from attn.backends.base import Implementation, Refusal, Spec
from attn.backends.triton.common import availability

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_HEAD_DIM = 512


def refusals(spec: Spec, most_key_dims: int = MAX_HEAD_DIM) -> Iterator[Refusal]:
    query, out = spec.problem.query, spec.outputs.out
    if query.dtype not in DTYPES:
        yield Refusal(f"takes float16, bfloat16 and float32, not {query.dtype}")
    if query.shape[-1] > most_key_dims or out.shape[-1] > MAX_HEAD_DIM:
        keys = "" if most_key_dims == MAX_HEAD_DIM else f" ({most_key_dims} for keys)"
        yield Refusal(f"takes head dimensions up to {MAX_HEAD_DIM}{keys}, not {max(query.shape[-1], out.shape[-1])}")
    mask = spec.problem.mask
    if any(0 in blocks.shape for blocks in (mask.rule_blocks, mask.sparse_blocks) if blocks is not None):
        yield Refusal("does not take a FunctionMask or a BlockSparseMask that has no blocks")


def _refusals(spec: Spec) -> Iterator[Refusal]:
    yield from refusals(spec)
    if spec.deterministic and spec.gradients and any(each is not None for each in spec.gradients.dcaptured):
        yield Refusal(
            "sums the gradient of a captured tensor in no fixed order, but deterministic results are asked for"
        )


def _prepare(spec: Spec) -> None:
    from attn.backends.triton.tiled.gradients import compute_gradients
    from attn.backends.triton.tiled.output import compute_output

    if spec.output_gradients is None or spec.gradients is None:
        compute_output(spec.problem, spec.outputs)
    else:
        compute_gradients(spec.problem, spec.outputs, spec.output_gradients, spec.gradients)


def _prepare_tangent(spec: Spec) -> None:
    from attn.backends.triton.tiled.tangent import compute_tangents

    assert spec.tangents is not None and spec.output_tangents is not None
    compute_tangents(spec.problem, spec.outputs, spec.tangents, spec.output_tangents)


TILED = Implementation(
    backend="triton_tiled",
    name="triton_tiled",
    prepare=_prepare,
    machine_refusals=availability.machine_refusals,
    refusals=_refusals,
    reservations=availability.reservations,
    batch_invariant=True,
    block_masks=True,
    score_mod=True,
)
TANGENT = dataclasses.replace(TILED, name="triton_tangent", prepare=_prepare_tangent, forward_mode=True)
