"""Every bias class built from lists of lengths, with the keys that each query should then see."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch

from attn import bias

CPU = torch.device("cpu")
WINDOW, LEFT, RIGHT, PAGE, GAP = 3, 2, 1, 2, 3


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


class Sample(NamedTuple):
    mask: bias.AttentionBias
    shape: tuple[int, int]  # for `materialize`
    k_len: int
    seen: torch.Tensor  # [queries, k_len]

    @property
    def call(self):
        return 1, self.shape[0], self.k_len, CPU


def _sample(mask, rule, q_seqlen, key_rows, k_len, columns=None):
    seen = torch.zeros(sum(q_seqlen), k_len, dtype=torch.bool)
    for first, nq, rows in zip(accumulate([0, *q_seqlen]), q_seqlen, key_rows, strict=False):
        for i in range(nq):
            seen[first + i, [row for j, row in enumerate(rows) if rule(i, j, len(rows) - nq)]] = True
    return Sample(mask, (sum(q_seqlen), k_len if columns is None else columns), k_len, seen)


def _ranges(starts, lengths):
    return [range(start, start + length) for start, length in zip(starts, lengths, strict=False)]


def _batched(make, rule):
    return lambda q, k: _sample(make(sum(q), sum(k)), rule, [sum(q)], [range(sum(k))], sum(k))


def _packed(finish, rule):
    def build(q, k):
        mask = finish(bias.BlockDiagonalMask.from_seqlens(q, k, device=CPU))
        return _sample(mask, rule, q, _ranges(accumulate([0, *k]), k), sum(k))

    return build


def _padded(cls, rule, **window):
    def build(q, k):
        padding = max(k) + GAP
        mask = cls.from_seqlens(q, padding, k, device=CPU, **window)
        return _sample(mask, rule, q, _ranges(range(0, len(k) * padding, padding), k), len(k) * padding)

    return build


def _gappy(cls, rule):
    def build(q, k):
        starts, rows = [GAP * s for s in reversed(range(len(k)))], GAP * len(k) + max(k)
        return _sample(cls.from_seqlens(q, [*starts, rows], k, device=CPU), rule, q, _ranges(starts, k), rows)

    return build


def _paged(cls, rule, start=None):
    def build(q, k):
        pages = (max(k) + GAP) // PAGE + 11
        table = torch.arange(len(k) * pages, dtype=torch.int32).flip(0).view(pages, len(k)).T.contiguous()
        starts = [start or 0] * len(k)
        mask = cls.from_seqlens(q, *([starts] if start else []), k, table, PAGE)
        spans = zip(table.tolist(), _ranges(starts, k), strict=True)
        rows = [[row[t // PAGE] * PAGE + t % PAGE for t in span] for row, span in spans]
        return _sample(mask, rule, q, rows, table.numel() * PAGE)

    return build


def _everything(i, j, d):
    return True


def _top_left(i, j, d):
    return j <= i


def _top_left_window(i, j, d):
    return i - WINDOW < j <= i


def _causal(i, j, d):
    return j <= i + d


def _causal_window(i, j, d):
    return i + d - WINDOW < j <= i + d


def _two_sided(i, j, d):
    return i + d - LEFT <= j <= i + d + RIGHT


def _sequence_mask(q, k):
    cu_q, cu_k = ints(0, *accumulate(q)), ints(0, *accumulate(k))
    mask = bias.SequenceMask(cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, causal=True, max_seqlen_q=max(q))
    return _sample(mask, _causal, q, _ranges(cu_k.tolist(), k), sum(k))


# Each takes query and key lengths, with no fewer keys than queries in any sequence.
BUILDERS: dict[type, Callable[[list[int], list[int]], Sample]] = {
    bias.LowerTriangularMask: _batched(lambda *_: bias.LowerTriangularMask(), _top_left),
    bias.LowerTriangularMaskWithTensorBias: _batched(
        lambda *shape: bias.LowerTriangularMask().add_bias(torch.zeros(shape)), _top_left
    ),
    bias.LowerTriangularFromBottomRightMask: _batched(lambda *_: bias.LowerTriangularFromBottomRightMask(), _causal),
    bias.LowerTriangularFromBottomRightLocalAttentionMask: _batched(
        lambda *_: bias.LowerTriangularFromBottomRightMask().make_local_attention(WINDOW), _causal_window
    ),
    bias.LocalAttentionFromBottomRightMask: _batched(
        lambda *_: bias.LocalAttentionFromBottomRightMask(LEFT, RIGHT), _two_sided
    ),
    bias.BlockDiagonalMask: _packed(lambda mask: mask, _everything),
    bias.BlockDiagonalCausalMask: _packed(lambda mask: mask.make_causal(), _top_left),
    bias.BlockDiagonalCausalLocalAttentionMask: _packed(
        lambda mask: mask.make_local_attention(WINDOW), _top_left_window
    ),
    bias.BlockDiagonalCausalFromBottomRightMask: _packed(lambda mask: mask.make_causal_from_bottomright(), _causal),
    bias.BlockDiagonalCausalLocalAttentionFromBottomRightMask: _packed(
        lambda mask: mask.make_local_attention_from_bottomright(WINDOW), _causal_window
    ),
    bias.SequenceMask: _sequence_mask,
    **{
        cls: layout(cls, rule, **extra)
        for cls, layout, rule, extra in [
            (bias.BlockDiagonalPaddedKeysMask, _padded, _everything, {}),
            (bias.BlockDiagonalCausalWithOffsetPaddedKeysMask, _padded, _causal, {}),
            (bias.BlockDiagonalCausalLocalAttentionPaddedKeysMask, _padded, _causal_window, {"window_size": WINDOW}),
            (
                bias.BlockDiagonalLocalAttentionPaddedKeysMask,
                _padded,
                _two_sided,
                {"window_left": LEFT, "window_right": RIGHT},
            ),
            (bias.BlockDiagonalGappyKeysMask, _gappy, _everything, {}),
            (bias.BlockDiagonalCausalWithOffsetGappyKeysMask, _gappy, _causal, {}),
            (bias.PagedBlockDiagonalPaddedKeysMask, _paged, _everything, {}),
            (bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask, _paged, _causal, {}),
            (bias.PagedBlockDiagonalGappyKeysMask, _paged, _everything, {"start": GAP}),
            (bias.PagedBlockDiagonalCausalWithOffsetGappyKeysMask, _paged, _causal, {"start": GAP}),
        ]
    },
}


def sample(cls):
    return BUILDERS[cls]([2, 0, 4], [5, 1, 4])


def rows_of(dense):
    """A [queries, keys] additive mask as strings in which 1 is a key that is seen."""
    return ["".join(map(str, row)) for row in (~dense.isneginf()).int().tolist()]


def keys_seen(spec, batch, q_len, k_len):
    """[batch, queries, rows of K]: the docstring of `MaskSpec`, followed to the letter."""
    seen = torch.zeros(batch, q_len, k_len, dtype=torch.bool)
    capacity = spec.block_tables.shape[1] * spec.page_size if spec.paged else k_len
    for s in range(len(spec.q_starts) - 1 if spec.packed else batch):
        first, last = spec.q_starts[s : s + 2].tolist() if spec.packed else (0, q_len)
        start = 0 if spec.k_starts is None else int(spec.k_starts[s])
        ends = spec.k_starts[1:] if spec.k_cumulative else spec.k_ends
        end = capacity if ends is None else int(ends[s])
        end = end if spec.k_lengths is None else start + int(spec.k_lengths[s])
        nq, nk = last - first, end - start
        o = (nk - nq) * spec.bottom_right + spec.offset + (0 if spec.offsets is None else int(spec.offsets[s]))
        for i in range(nq):
            for c in range(start + max(i + o - spec.left, 0), start + min(i + o + spec.right + 1, nk)):
                page, within = divmod(c, spec.page_size or capacity)
                row = int(spec.block_tables[s, page]) * spec.page_size + within if spec.paged else c
                seen[0 if spec.packed else s, first + i, row] = True
    return seen
