"""One rank's plan for a ring: which rows travel at each step, and which calls compute what the mask leaves visible."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from attn.core.mask import UNBOUNDED, MaskSpec
from attn.distributed._geometry import Geometry, hull, overlap
from attn.distributed._sharding import Chunk, Sharding, cut


class Block(NamedTuple):
    """One call of a kernel, on rows of this rank's queries and of some rank's keys."""

    rows: range
    keys: range
    query_positions: range
    key_positions: range
    sequences: range
    band: MaskSpec  # with no tensors
    tables: tuple[list[int], ...]  # query starts, key starts, key ends and offsets; none for a single sequence
    scores: int
    uniform: bool  # nothing is hidden or added, so positions do not matter

    def mask(self, whole: MaskSpec, device: torch.device) -> MaskSpec:
        slopes = whole.slopes
        if whole.packed and slopes is not None and slopes.ndim == 2 and slopes.shape[0] > 1:
            slopes = cut(slopes, self.sequences, 0)
        mask = self.band._replace(bias=whole.bias, second_bias=whole.second_bias, keep=whole.keep, slopes=slopes)
        mask = mask.map_dense(self.part_of)
        if not self.tables:
            return mask
        q_starts, k_starts, k_ends, offsets = (
            torch.tensor(table, dtype=torch.int32, device="cpu").to(device, non_blocking=True) for table in self.tables
        )
        mask = mask._replace(k_starts=k_starts, k_ends=k_ends, offsets=offsets, keys_overlap=whole.keys_overlap)
        return mask._replace(q_starts=q_starts) if whole.packed else mask

    def part_of(self, dense: Tensor) -> Tensor:
        for dim, positions in ((-2, self.query_positions), (-1, self.key_positions)):
            dense = dense if dense.shape[dim] == 1 else cut(dense, positions, dim)
        return dense


class RingStep(NamedTuple):
    """Every rank works on the keys of the rank `distance` behind it."""

    distance: int
    borrowed: range  # the rows of that rank's keys that this one needs
    lent: range  # the rows of this rank's keys that the rank as far ahead needs
    blocks: list[Block]  # their `keys` count from the first borrowed row


class Schedule(NamedTuple):
    # The blocks on the rank's own keys, as two steps of like cost: they need no transfer, so they can cover one.
    opening: RingStep
    closing: RingStep
    remote: list[RingStep]


@functools.lru_cache(maxsize=32)  # every layer of a model asks for the same
def schedule_for(geometry: Geometry, queries: Sharding, keys: Sharding, rank: int) -> Schedule:
    ranks = queries.ranks
    key_chunks = [keys.chunks(each) for each in range(ranks)]
    reaches = [
        [hull(area.keys for area in geometry.visible(chunk.positions, range(keys.length))) for chunk in chunks]
        for chunks in map(queries.chunks, range(ranks))
    ]

    def needed(borrower: int, distance: int) -> range:
        chunks = key_chunks[borrower - distance]
        return hull(chunk.rows_of(overlap(reach, chunk.positions)) for reach in reaches[borrower] for chunk in chunks)

    def blocks_at(distance: int, first_key: int) -> list[Block]:
        chunks = [Chunk(positions, row - first_key) for positions, row in key_chunks[rank - distance]]
        return [block for own in queries.chunks(rank) for chunk in chunks if (block := _block(geometry, own, chunk))]

    # All ranks leave out the same steps. Were each to skip its own idle ones, they could wait for each other.
    remote = []
    for distance in range(1, ranks):
        if any(needed(borrower, distance) for borrower in range(ranks)):
            borrowed, lent = needed(rank, distance), needed((rank + distance) % ranks, distance)
            remote.append(RingStep(distance, borrowed, lent, _joined(blocks_at(distance, borrowed.start))))
    opening, closing = (
        RingStep(0, range(keys.size(rank)), range(0), _joined(half)) for half in _halves(blocks_at(0, 0))
    )
    return Schedule(opening, closing, remote)


def _block(geometry: Geometry, query_chunk: Chunk, key_chunk: Chunk) -> Block | None:
    visible = geometry.visible(query_chunk.positions, key_chunk.positions)
    if not visible:
        return None
    queries, keys = hull(area.queries for area in visible), hull(area.keys for area in visible)
    areas = geometry.areas[visible[0].sequence : visible[-1].sequence + 1] if geometry.packed else geometry.areas
    band = MaskSpec(geometry.left, geometry.right, bottom_right=False)
    tables: tuple[list[int], ...] = ()
    if len(areas) == 1:
        offset = areas[0].diagonal + queries.start - keys.start
        # A side that hides nothing here is dropped, since a kernel with no band is faster.
        left = band.left if len(queries) - 1 + offset - band.left > 0 else UNBOUNDED
        right = band.right if offset + band.right < len(keys) - 1 else UNBOUNDED
        band = band._replace(left=left, right=right, offset=offset)
    else:
        rows = [overlap(area.queries, queries) for area in areas]
        columns = [overlap(area.keys, keys) for area in areas]
        tables = (
            [span.start - queries.start for span in rows] + [len(queries)],
            [span.start - keys.start for span in columns],
            [span.stop - keys.start for span in columns],
            [area.diagonal + q.start - k.start for area, q, k in zip(areas, rows, columns, strict=True)],
        )
        band = band._replace(max_q=max(map(len, rows)), max_k=max(map(len, columns)))
    return Block(
        query_chunk.rows_of(queries),
        key_chunk.rows_of(keys),
        queries,
        keys,
        range(areas[0].sequence, areas[-1].sequence + 1),
        band,
        tables,
        scores=sum(map(geometry.scores_in, visible)),
        uniform=not (tables or band.banded or geometry.positional),
    )


def _joined(blocks: list[Block]) -> list[Block]:
    """Fewer, larger calls: each one costs a pass over its results, to merge or to sum them."""
    for first in blocks:
        for second in blocks:
            stacked = first.keys == second.keys and first.rows.stop == second.rows.start
            abreast = first.rows == second.rows and first.keys.stop == second.keys.start
            if first.uniform and second.uniform and (stacked or abreast):
                both = first._replace(rows=hull([first.rows, second.rows]), keys=hull([first.keys, second.keys]))
                return _joined([both, *(block for block in blocks if block is not first and block is not second)])
    return blocks


def _halves(blocks: list[Block]) -> tuple[list[Block], list[Block]]:
    halves: tuple[list[Block], list[Block]] = [], []
    for block in sorted(blocks, key=lambda block: -block.scores):
        min(halves, key=lambda half: sum(each.scores for each in half)).append(block)
    return halves
