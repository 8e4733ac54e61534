"""Cuts a call into bundles whose tiles stay in the processor's cache."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn.backends.reference.bundle import Band, Bundle, Index
from attn.core.arithmetic import ceil_div
from attn.core.mask import MaskSpec
from attn.core.problem import Problem
from attn.core.quantized import features_in


class Budget(NamedTuple):
    rows: int  # of one head's tile, counting every query head that shares the keys
    keys: int
    scores: int  # of a tile over all of a bundle's heads and sequences
    operands: int = 1 << 22  # elements of Q, K and V that a bundle holds at once, unless one head has more


class Places(NamedTuple):
    """Where sequences of one geometry lie."""

    sequences: Sequence[int]
    first_rows: Sequence[int]
    first_columns: Sequence[int]


def budget_for(device: torch.device) -> Budget:
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return Budget(rows=256, keys=512, scores=threads << 18, operands=max(threads, 4) << 20)
    return Budget(rows=1024, keys=1024, scores=1 << 22)  # an accelerator pays by the launch


def bundles(problem: Problem) -> Iterator[Bundle]:
    """Covers each query row that sees a key exactly once."""
    budget = budget_for(problem.query.device)
    _, _, groups, heads, head_dim = problem.query.shape
    kv_heads, value_dim = problem.value.shape[3], features_in(problem.value)
    sharing = heads // kv_heads

    for band, places in places_by_band(problem).items():
        if not band.rows:
            continue
        keys = len(band.keys_of(band.rows))
        rows_per_tile = min(len(band.rows), max(1, budget.rows // sharing))
        merged_rows = rows_per_tile * sharing
        keys_per_tile = min(keys, max(budget.keys, budget.rows * budget.keys // merged_rows))
        room = min(
            budget.scores // (merged_rows * keys_per_tile),
            budget.operands // ((merged_rows + keys) * (head_dim + value_dim)),
        )
        if not problem.batch_invariant:  # too few heads to keep every thread busy make up for it with keys
            scores = len(places.sequences) * groups * kv_heads * merged_rows * keys_per_tile
            keys_per_tile *= max(1, budget.scores // scores)
        for some_sequences, some_groups, some_kv_heads in itertools.product(
            _slices(len(places.sequences), 1 if problem.batch_invariant else room // (groups * kv_heads)),
            _slices(groups, room // kv_heads),
            _slices(kv_heads, room),
        ):
            where = _locate(problem, Places(*(column[some_sequences] for column in places)))
            yield Bundle(problem, band, *where, some_groups, some_kv_heads, rows_per_tile, keys_per_tile)


def _slices(count: int, step: int) -> list[slice]:
    """Of about equal length: a short last one would leave threads idle."""
    pieces = ceil_div(count, max(1, step))
    return [slice(i * count // pieces, (i + 1) * count // pieces) for i in range(pieces)]


def _locate(problem: Problem, places: Places) -> tuple[Index, Index, int | Tensor, int | Tensor]:
    """A bundle's sequences, batch, first row and first column."""
    first, count = places.sequences[0], len(places.sequences)
    neighbours = places.sequences[-1] == first + count - 1
    if neighbours and len(set(places.first_rows)) == len(set(places.first_columns)) == 1:
        span = slice(first, first + count)
        return span, slice(0, 1) if problem.mask.packed else span, places.first_rows[0], places.first_columns[0]
    sequences, first_row, first_column = torch.tensor(places, device=problem.query.device)[:, :, None]
    return sequences, torch.zeros_like(sequences) if problem.mask.packed else sequences, first_row, first_column


def places_by_band(problem: Problem) -> dict[Band, Places]:
    mask, count = problem.mask, problem.sequences
    rows, capacity = problem.query.shape[1], problem.key_capacity
    if not (mask.places_rows or mask.offsets is not None):
        offset = (capacity - rows) * mask.bottom_right + mask.offset
        return {_band(mask, rows, capacity, offset): Places(range(count), [0] * count, [0] * count)}

    refuse_capture(problem)
    found = defaultdict(list)
    for sequence, ((first_row, queries), (first_column, keys), offset) in enumerate(problem.read_tables()):
        found[_band(mask, queries, keys, offset)].append((sequence, first_row, first_column))
    return {band: Places(*zip(*places, strict=True)) for band, places in found.items()}


def refuse_capture(problem: Problem) -> None:
    if problem.query.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "the reference backend reads a mask's sequence lengths on the host, so a CUDA graph cannot capture "
            "this call; attn.explain says why no GPU kernel took it"
        )


def _band(mask: MaskSpec, queries: int, keys: int, offset: int) -> Band:
    return Band(queries, keys, offset, lowest=offset - mask.left, highest=offset + mask.right)
