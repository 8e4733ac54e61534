"""A Problem as the records that kernels receive.

Triton specialises a kernel on each member of a record: None and `tl.constexpr` compile away, and an integer is
sorted by whether it is 1, a multiple of 16 or neither. Two rules follow from how Triton handles records:

- Inside a kernel, hand them on as they are. Assigning or returning one turns its constants into run-time values.
- A record that holds records must end with a `tl.constexpr`. Otherwise Triton 3.6 forgets the inner constants
  when it enters a loop, and reads them as None.
"""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from attn.backends.triton.common.hidden import hide, unspecialised
from attn.backends.triton.common.score_mod import ScoreFunctions, score_mod_params
from attn.core.bound import multiple_of
from attn.core.bound_tensor import VECTOR_BYTES, broadcast_strides
from attn.core.dropout import Dropout
from attn.core.mask import RULE_BLOCK
from attn.core.problem import Coefficients, Problem
from attn.core.quantized import ENCODINGS, features_in

_TRUE, _FALSE = tl.constexpr(True), tl.constexpr(False)
_FORMATS = {encoding.dtype: tl.constexpr(name) for name, encoding in ENCODINGS.items()}


class View(NamedTuple):
    """A tensor [batch, row, group, head, width]. A bias has the same axes, with columns for its width."""

    pointer: Tensor
    batch_stride: int
    row_stride: int
    group_stride: int
    head_stride: int
    last_stride: int
    width: int | tl.constexpr
    # A divisor of the first four strides. Triton itself notes only multiples of 16, and would read a head of 40
    # two bytes at a time.
    alignment: tl.constexpr
    one_row: tl.constexpr = _FALSE  # a bias that is the same for every query, such as a key-padding mask


class CodingParams(NamedTuple):
    """How to read a View of codes, which holds bytes. The Views here have groups for their width."""

    scale: View
    shift: View | None
    by_token: tl.constexpr
    group_size: tl.constexpr  # in features
    format: tl.constexpr


class Sizes(NamedTuple):
    """All hidden."""

    batch: int
    rows: int
    columns: int
    sequences: int
    pages: int
    groups: int
    heads: int  # query heads in a group
    spare_queries: int


class BandParams(NamedTuple):
    """All hidden, so causal, windowed and unmasked calls share a kernel."""

    left: int
    right: int
    offset: int
    bottom_right: int


class TableParams(NamedTuple):
    q_starts: Tensor | None
    k_starts: Tensor | None
    k_ends: Tensor | None
    k_lengths: Tensor | None
    offsets: Tensor | None
    block_tables: Tensor | None
    block_tables_stride: int | None  # hidden
    k_cumulative: tl.constexpr
    page_size: tl.constexpr


class Slopes(NamedTuple):
    pointer: Tensor
    sequence_stride: int
    head_stride: int


class Dropping(NamedTuple):
    seed: Tensor
    threshold: int  # hidden
    keep_scale: float


class Blocks(NamedTuple):
    """[sequence, group, head, query block, key block], each entry HIDDEN, FULL or more. All integers are hidden."""

    pointer: Tensor
    sequence_stride: int
    group_stride: int
    head_stride: int
    row_stride: int
    column_stride: int
    last_row: int
    last_column: int
    rows: tl.constexpr  # of a block
    columns: tl.constexpr


class Covered(NamedTuple):
    """The lengths that a mask's blocks describe, hidden."""

    queries: int
    keys: int


class TileLists(NamedTuple):
    """For each tile that a program may own, the tiles that it must visit. All integers are hidden.

    A list has the counts of its full and its partial tiles, and then a place for each of the `other_tiles`. The full
    ones ascend from the first place, and the partial ones from the last, backwards.
    """

    entries: Tensor  # int32 [sequences, lanes, own_tiles, 2 + other_tiles]
    sequences: int  # 1 if they share their lists
    lanes: int  # likewise
    own_tiles: int
    other_tiles: int


class CallParams(NamedTuple):
    query: View
    key: View
    value: View
    key_coding: CodingParams | None
    value_coding: CodingParams | None
    sizes: Sizes
    heads_per_kv_head: int
    band: BandParams
    tables: TableParams
    scale: float
    softcap: float | None
    bias: View | None
    second_bias: View | None
    keep: View | None
    slopes: Slopes | None
    sinks: Tensor | None
    dropout: Dropping | None
    rule: Blocks | None
    bitmaps: Tensor | None
    sparse: Blocks | None
    covered: Covered | None
    score_mod: ScoreFunctions | None
    captured: tuple[Any, ...] | None
    # Nothing is done to the scores and the scale is positive, so it can wait and join the exponential's factor.
    scale_late: tl.constexpr
    # These two are each kernel's own: see `tile_lists`.
    lists: TileLists | None = None
    keep_on_edges: tl.constexpr = _FALSE  # the lists say where `keep` hides nothing


def call_of(problem: Problem) -> CallParams:
    mask = problem.mask
    batch, rows, groups, heads, _ = problem.query.shape
    columns = problem.key_capacity
    sizes = (batch, rows, columns, problem.sequences, problem.key.shape[0], groups, heads, problem.spare_queries)
    plain_scores = all(each is None for each in (problem.softcap, mask.bias, mask.slopes, problem.score_mod))
    score_mod, captured = (None, None) if problem.score_mod is None else score_mod_params(problem.score_mod)
    sparse = mask.sparse_blocks
    return CallParams(
        query=view_of(problem.query),
        key=view_of(problem.key if problem.key_coefficients is None else problem.key.view(torch.int8)),
        value=view_of(problem.value if problem.value_coefficients is None else problem.value.view(torch.int8)),
        key_coding=None if problem.key_coefficients is None else _coding(problem.key, problem.key_coefficients),
        value_coding=None if problem.value_coefficients is None else _coding(problem.value, problem.value_coefficients),
        sizes=Sizes(*map(hide, sizes)),
        heads_per_kv_head=problem.sharing,
        band=BandParams(*map(hide, (mask.left, mask.right, mask.offset, mask.bottom_right))),
        tables=TableParams(
            q_starts=mask.q_starts,
            k_starts=mask.k_starts,
            k_ends=mask.k_ends,
            k_lengths=mask.k_lengths,
            offsets=mask.offsets,
            block_tables=mask.block_tables,
            block_tables_stride=None if mask.block_tables is None else hide(mask.block_tables.stride(0)),
            k_cumulative=_TRUE if mask.k_cumulative else _FALSE,
            page_size=tl.constexpr(mask.page_size),
        ),
        scale=unspecialised(problem.scale),
        softcap=unspecialised(problem.softcap),
        bias=None if mask.bias is None else dense_view_of(mask.bias, columns),
        second_bias=None if mask.second_bias is None else dense_view_of(mask.second_bias, columns),
        keep=None if mask.keep is None else dense_view_of(mask.keep, columns),
        slopes=None if mask.slopes is None else Slopes(mask.slopes, *mask.slopes.stride()),
        sinks=problem.sinks,
        dropout=None if problem.dropout is None else _dropping(problem.dropout),
        rule=None if mask.rule_blocks is None else _rule(mask.rule_blocks, groups, heads),
        bitmaps=mask.rule_bitmaps,
        sparse=None if sparse is None else blocks_of(sparse, mask.sparse_rows, mask.sparse_columns),
        covered=Covered(hide(mask.covered_queries), hide(mask.covered_keys)) if mask.by_blocks else None,
        score_mod=score_mod,
        captured=captured,
        scale_late=_TRUE if plain_scores and problem.positive_scale else _FALSE,
    )


def view_of(tensor: Tensor) -> View:
    """For a tensor laid out like the query."""
    batch, row, group, head, last = broadcast_strides(tensor)
    alignment = math.gcd(VECTOR_BYTES // tensor.itemsize, *map(multiple_of, (batch, row, group, head)))
    return View(tensor, batch, row, group, head, last, tl.constexpr(tensor.shape[-1]), tl.constexpr(alignment))


def dense_view_of(tensor: Tensor, columns: int) -> View:
    """For a tensor laid out like the bias."""
    batch, group, head, row, last = broadcast_strides(tensor)
    return View(tensor, batch, row, group, head, last, columns, tl.constexpr(1), _TRUE if row == 0 else _FALSE)


def blocks_of(tensor: Tensor, rows: int, columns: int) -> Blocks:
    numbers = *broadcast_strides(tensor), tensor.shape[3] - 1, tensor.shape[4] - 1
    fields: tuple[Any, ...] = *map(hide, numbers), tl.constexpr(rows), tl.constexpr(columns)
    return Blocks(tensor, *fields)


def _rule(blocks: Tensor, groups: int, heads: int) -> Blocks:
    sequence, head, row, column = broadcast_strides(blocks)
    shape = blocks.shape[0], groups, heads, *blocks.shape[2:]
    return blocks_of(blocks.as_strided(shape, (sequence, heads * head, head, row, column)), RULE_BLOCK, RULE_BLOCK)


def _coding(codes: Tensor, coefficients: Coefficients) -> CodingParams:
    scale, shift = (None if tensor is None else view_of(tensor) for tensor in coefficients[:2])
    assert scale is not None
    by_token = any(view.row_stride or view.batch_stride for view in (scale, shift) if view is not None)
    group_size = features_in(codes) // coefficients.scale.shape[-1]
    return CodingParams(scale, shift, _TRUE if by_token else _FALSE, tl.constexpr(group_size), _FORMATS[codes.dtype])


def _dropping(dropout: Dropout) -> Dropping:
    return Dropping(dropout.seed, hide(dropout.threshold), unspecialised(dropout.keep_scale))
