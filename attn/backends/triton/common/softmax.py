"""The online softmax of a forward pass, and its probabilities again in a backward pass.

The row max is always subtracted before any factor is applied: the other order overflows at a bias of finfo.min,
and leaves a huge row max short of exactly 0.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn.backends.triton.common.arguments import CallParams
from attn.backends.triton.common.numerics import INFINITY, LOG2_E
from attn.backends.triton.common.scores import score_unit
from attn.backends.triton.common.sequence import Head


class OnlineSoftmax(NamedTuple):
    row_max: tl.tensor  # in units of `score_unit`
    row_sum: tl.tensor


class Normaliser(NamedTuple):
    factor: tl.tensor  # turns a row's weighted sum of values into its output
    lse: tl.tensor
    lse_residual: tl.tensor


@triton.jit
def start_softmax(rows: tl.constexpr) -> OnlineSoftmax:
    return OnlineSoftmax(tl.full([rows], -INFINITY, tl.float32), tl.zeros([rows], tl.float32))


@triton.jit
def advance_softmax(
    call: CallParams, softmax: OnlineSoftmax, scores: tl.tensor
) -> tuple[OnlineSoftmax, tl.tensor, tl.tensor]:
    """Takes in [rows, keys] scores. Returns the new state, their weights, and the factor for earlier weights."""
    to_log2 = score_unit(call) * LOG2_E
    row_max = tl.maximum(softmax.row_max, tl.max(scores, 1))
    origin = _origin(row_max)
    weights = tl.exp2((scores - origin[:, None]) * to_log2)
    decay = tl.exp2((softmax.row_max - origin) * to_log2)
    return OnlineSoftmax(row_max, tl.fma(softmax.row_sum, decay, tl.sum(weights, 1))), weights, decay


@triton.jit
def finish_softmax(call: CallParams, softmax: OnlineSoftmax, head: Head) -> Normaliser:
    """Adds the sink, if there is one. A row that saw nothing gets an output of 0, and a NaN stays a NaN."""
    row_max, row_sum, decay = softmax.row_max * score_unit(call), softmax.row_sum, 1.0
    if call.sinks is not None:
        sink = tl.load(call.sinks + head.number)
        with_sink = tl.maximum(row_max, sink)
        decay = tl.exp(row_max - _origin(with_sink))
        row_max, row_sum = with_sink, row_sum * decay + tl.exp(sink - _origin(with_sink))
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    log_sum = tl.log(row_sum)
    lse = row_max + log_sum
    return Normaliser(decay / row_sum, lse, tl.where(empty, 0.0, (row_max - lse) + log_sum))


@triton.jit
def store_lse(
    normaliser: Normaliser,
    lse: tl.tensor,
    lse_residual: tl.tensor,
    offsets: tl.tensor,
    owned: tl.tensor,
    part: tl.tensor,
) -> None:
    """Either pointer may be None. Of the programs that share the rows' dimensions, the first stores."""
    if lse is not None and part == 0:
        tl.store(lse + offsets, normaliser.lse, owned)
    if lse_residual is not None and part == 0:
        tl.store(lse_residual + offsets, normaliser.lse_residual, owned)


@triton.jit
def subtractable(lse: tl.tensor) -> tl.tensor:
    """An LSE as `probabilities` takes it: an empty row's becomes +inf, which gives every key a weight of 0."""
    return tl.where(lse == -INFINITY, INFINITY, lse)


@triton.jit
def probabilities(call: CallParams, scores: tl.tensor, lse: tl.tensor, lse_residual: tl.tensor) -> tl.tensor:
    exponent = (scores * score_unit(call) - lse) - lse_residual
    # The forward pass may have rounded a huge score the other way, by more than the exponential can bear.
    return tl.exp2(tl.minimum(exponent, 0.0, tl.PropagateNan.ALL) * LOG2_E)


@triton.jit
def _origin(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from a row's scores, avoiding -inf - -inf."""
    return tl.where(row_max == -INFINITY, 0.0, row_max)
