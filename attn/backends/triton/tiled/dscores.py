"""The step that the backward kernels share: from a tile of products to the gradient of its scores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn.backends.triton.common.arguments import CallParams, View, view_of
from attn.backends.triton.common.dropout import drop, keep_scale
from attn.backends.triton.common.hidden import reveal
from attn.backends.triton.common.rows import lse_offsets
from attn.backends.triton.common.sequence import Head, Sequence, stream_of
from attn.core.problem import OutputGradients, Outputs


class BackwardParams(NamedTuple):
    """What every backward kernel reads of a query row, besides the query."""

    dout: View
    # Each row's LSE and delta in one int64, [B, G, H, Mq rounded up to even]. A thread of the dK/dV kernel needs
    # those of many rows at every step, and this way gets four numbers with each load.
    pairs: Tensor
    lse_residual: Tensor | None
    has_residual: tl.constexpr


class RowTerms(NamedTuple):
    lse: tl.tensor
    lse_residual: tl.tensor
    delta: tl.tensor


def backward_params(saved: Outputs, output_gradients: OutputGradients) -> BackwardParams:
    batch, rows, groups, heads, _ = saved.out.shape
    pairs = saved.out.new_empty(batch, groups, heads, rows + rows % 2, dtype=torch.int64)
    return BackwardParams(
        view_of(output_gradients.dout), pairs, saved.lse_residual, tl.constexpr(saved.lse_residual is not None)
    )


@triton.jit
def store_row_terms(
    call: CallParams,
    backward: BackwardParams,
    sequence: Sequence,
    head: Head,
    queries: tl.tensor,
    present: tl.tensor,
    terms: RowTerms,
) -> None:
    low, high = terms.lse.to(tl.uint32, bitcast=True), terms.delta.to(tl.int32, bitcast=True)
    tl.store(_pairs(call, backward, sequence, head, queries), low.to(tl.int64) | (high.to(tl.int64) << 32), present)


@triton.jit
def load_row_terms(
    call: CallParams, backward: BackwardParams, sequence: Sequence, head: Head, queries: tl.tensor, present: tl.tensor
) -> RowTerms:
    """An absent row gets zeros. Its weights are then finite, and meet a dout of 0."""
    pairs = tl.load(_pairs(call, backward, sequence, head, queries), present, 0)
    lse = pairs.to(tl.int32).to(tl.float32, bitcast=True)
    delta = (pairs >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return RowTerms(lse, load_residual(backward, lse_offsets(call, sequence, head, queries), present), delta)


@triton.jit
def load_residual(backward: BackwardParams, offsets: tl.tensor, present: tl.tensor) -> tl.tensor:
    residual = tl.zeros(offsets.shape, tl.float32)
    if backward.has_residual:
        residual = tl.load(backward.lse_residual + offsets, present, 0.0)
    return residual


@triton.jit
def _pairs(call: CallParams, backward: BackwardParams, sequence: Sequence, head: Head, queries: tl.tensor) -> tl.tensor:
    even_rows = (reveal(call.sizes.rows) + 1) // 2 * 2
    return backward.pairs + (stream_of(call, sequence, head) * even_rows + sequence.first_row) + queries


@triton.jit
def score_gradient(
    call: CallParams,
    sequence: Sequence,
    head: Head,
    weights: tl.tensor,
    dweights: tl.tensor,
    delta: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    """`weights` are the probabilities before dropout, and `dweights` is dout.v: their gradient after it."""
    return weights * (drop(call, sequence, head, dweights, queries, keys) * keep_scale(call) - delta)
