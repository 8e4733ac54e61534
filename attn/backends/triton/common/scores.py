"""From the products q.k to masked scores."""

import triton
import triton.language as tl

from attn.backends.triton.common.arguments import CallParams, View
from attn.backends.triton.common.numerics import INFINITY, tanh, widen
from attn.backends.triton.common.rows import address
from attn.backends.triton.common.score_mod import chained
from attn.backends.triton.common.sequence import Head, Sequence
from attn.backends.triton.common.visibility import visible


@triton.jit
def score_unit(call: CallParams) -> tl.tensor:
    """The positive factor that `score` leaves for the softmax to apply."""
    return call.scale if call.scale_late else 1.0


@triton.jit
def score(
    call: CallParams,
    sequence: Sequence,
    head: Head,
    products: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    edge: tl.constexpr,
) -> tl.tensor:
    """Scores in units of `score_unit`, and -inf for hidden keys. Only an `edge` tile is held against the band."""
    scores = _unmodified(call, sequence, head, products, queries, keys)
    if call.score_mod is not None:
        scores = call.score_mod.value(scores, sequence.number, head.number, queries, keys, call.captured)
        scores = tl.broadcast_to(scores, products.shape)
        if edge:  # Past the last query the function may give NaN, which would reach dK and dV.
            scores = tl.where(queries < sequence.queries, scores, -INFINITY)
    if call.keep is not None and (edge or not call.keep_on_edges):
        scores = tl.where(_load_dense(call.keep, sequence, head, queries, keys), scores, -INFINITY)
    if edge:
        scores = tl.where(visible(sequence, queries, keys), scores, -INFINITY)
    return scores


@triton.jit
def _unmodified(
    call: CallParams, sequence: Sequence, head: Head, products: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    scores = products
    if call.softcap is not None:
        scores = call.softcap * tanh(products * (call.scale / call.softcap))
    elif not call.scale_late:
        scores *= call.scale
    if call.bias is not None:
        scores += widen(_load_dense(call.bias, sequence, head, queries, keys))
    if call.second_bias is not None:
        scores += widen(_load_dense(call.second_bias, sequence, head, queries, keys))
    if call.slopes is not None:
        offset = sequence.number.to(tl.int64) * call.slopes.sequence_stride + head.number * call.slopes.head_stride
        scores -= tl.load(call.slopes.pointer + offset) * tl.abs(queries + sequence.diagonal - keys).to(tl.float32)
    return scores


@triton.jit
def through_score_mod(
    call: CallParams,
    sequence: Sequence,
    head: Head,
    products: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    dscores: tl.tensor,
) -> tl.tensor:
    """The gradient of the score function's input, given that of its result."""
    if call.score_mod is not None:
        scores = _unmodified(call, sequence, head, products, queries, keys)
        dscores = chained(
            dscores, call.score_mod.slope(scores, sequence.number, head.number, queries, keys, call.captured)
        )
    return dscores


@triton.jit
def add_to_captured(
    call: CallParams,
    sequence: Sequence,
    head: Head,
    products: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    dscores: tl.tensor,
    dcaptured: tl.tuple,
) -> None:
    if call.score_mod is not None:
        scores = _unmodified(call, sequence, head, products, queries, keys)
        call.score_mod.learn(scores, sequence.number, head.number, queries, keys, call.captured, dscores, dcaptured)


@triton.jit
def through_softcap(call: CallParams, products: tl.tensor, dscores: tl.tensor) -> tl.tensor:
    """The gradient of `scale * products`, given that of the scores."""
    if call.softcap is not None:
        capped = tanh(products * (call.scale / call.softcap))
        dscores *= tl.fma(-capped, capped, 1.0)
    return dscores


@triton.jit
def dense_elements(
    view: View, sequence: Sequence, head: Head, queries: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers into a tensor laid out like the bias, and which of them exist.

    Columns are bounded by the tensor and not by the sequence, whose length would force element-wise loads.
    """
    rows = address(view, sequence.batch, sequence.first_row + queries, head.group, head.query)
    return rows + columns.to(tl.int64) * view.last_stride, (queries < sequence.queries) & (columns < view.width)


@triton.jit
def _load_dense(view: View, sequence: Sequence, head: Head, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    columns = sequence.first_column + keys
    if view.one_row:
        row = address(view, sequence.batch, 0, head.group, head.query)
        pointers, exist = row + columns.to(tl.int64) * view.last_stride, columns < view.width
    else:
        pointers, exist = dense_elements(view, sequence, head, queries, columns)
    return tl.load(pointers, exist, 0.0)
