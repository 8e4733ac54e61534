"""A `MaskSpec` as a dense additive tensor: the one implementation of `materialize`."""

import math

import torch
from torch import Tensor

from attn.bias._bitmaps import is_seen
from attn.bias._checks import MaskError
from attn.core.arithmetic import broadcasts_to
from attn.core.mask import MaskSpec
from attn.core.tables import read_tables


def render(spec: MaskSpec, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """`shape` is ([batch, [groups,] [heads,]] queries, rows of K)."""
    spec = MaskSpec(*(field.to(device) if isinstance(field, Tensor) else field for field in spec))  # type: ignore[arg-type]
    if math.prod(shape) == 0:
        return torch.zeros(shape, dtype=dtype, device=device)
    capacity = _capacity(spec, shape[-1])
    sequence, i, start, nk, offset = _locate_queries(spec, shape, capacity, device)
    diagonal = i + offset
    j = torch.arange(capacity, device=device) - start
    visible = (j >= (diagonal - spec.left).clamp(min=0)) & (j < torch.minimum(diagonal + spec.right + 1, nk))

    scores = torch.zeros((), dtype=torch.promote_types(dtype, torch.float32), device=device)
    columns = (*shape[:-1], capacity)
    if spec.keep is not None:
        visible = visible & _fitted(spec.keep, columns, spec.paged)
    if spec.by_blocks:
        visible = visible & _seen_by_blocks(spec, sequence, i, j, shape)
    for bias in (spec.bias, spec.second_bias):
        if bias is not None:
            scores = scores + _fitted(bias, columns, spec.paged)
    if spec.slopes is not None:
        scores = scores - _slopes(spec, spec.slopes.to(scores.dtype), sequence, shape) * (diagonal - j).abs()
    if spec.indices is not None:
        counts = _times_listed(spec.indices, start, columns)
        scores, visible = scores + counts.clamp(min=1).to(scores.dtype).log(), visible & (counts > 0)
    scores = torch.where(visible, scores, -math.inf)
    if spec.block_tables is not None:
        scores = _onto_cache_rows(scores, spec.block_tables, spec.page_size, sequence, shape[-1])
    return scores.to(dtype).expand(shape).contiguous()


def _locate_queries(
    spec: MaskSpec, shape: tuple[int, ...], capacity: int, device: torch.device | str
) -> tuple[Tensor, ...]:
    """Each row's sequence, its place in it, and that sequence's first key, keys and offset."""
    by_batch = len(shape) > 2 and (spec.ragged_keys or spec.paged or spec.offsets is not None or spec.by_blocks)
    count = len(spec.q_starts) - 1 if spec.q_starts is not None else shape[0] if by_batch else 1
    sequences = read_tables(spec, count, shape[-2], capacity, shape[-1] // (spec.page_size or 1))
    rows = torch.arange(shape[-2], device=device)[:, None]
    if spec.q_starts is None:
        sequence = torch.arange(count, device=device).view(-1, *[1] * (len(shape) - 1))
    else:  # The rows after the last sequence are one more, with no keys.
        sequence = torch.searchsorted(spec.q_starts.long(), rows, right=True).clamp(min=1) - 1
    table = [(first_row, *keys, offset) for (first_row, _), keys, offset in sequences] + [(0, 0, 0, 0)]
    first_row, *of_keys = torch.tensor(table, device=device)[sequence].unbind(-1)
    return sequence.clamp(max=max(count - 1, 0)), rows - first_row, *of_keys


def _capacity(spec: MaskSpec, rows: int) -> int:
    if spec.block_tables is None:
        return rows
    widths = [dense.shape[-1] for dense in spec.dense_terms if dense.shape[-1:] > (1,)]
    return min([spec.block_tables.shape[1] * spec.page_size, *widths])


def _fitted(dense: Tensor, shape: tuple[int, ...], paged: bool) -> Tensor:
    if paged and dense.ndim:
        dense = dense[..., : shape[-1]]
    while dense.ndim > len(shape) and dense.shape[0] == 1:
        dense = dense[0]
    if not broadcasts_to(dense.shape, shape):
        raise MaskError(f"the tensor bias of shape {list(dense.shape)} does not broadcast to {list(shape)}")
    return dense


def _times_listed(indices: Tensor, start: Tensor, shape: tuple[int, ...]) -> Tensor:
    """How often each row lists each column, where `start` is the column of its first key."""
    lists = (indices if indices.ndim == 4 else indices[:, :, None]).transpose(1, 2)
    batch, heads, capacity = shape[0] if len(shape) > 2 else 1, shape[1:-2], shape[-1]
    if (
        lists.shape[0] != batch
        or lists.shape[2] != shape[-2]
        or not lists.shape[1]
        or math.prod(heads) % lists.shape[1]
    ):
        raise MaskError(f"TopKMask indices of shape {list(indices.shape)} do not fit the shape {list(shape)}")
    if lists.shape[1] == 1:
        heads = (1,) * len(heads)
    lists = lists.repeat_interleave(math.prod(heads) // lists.shape[1], 1)
    lists = lists.reshape(*shape[:-2][:1], *heads, *lists.shape[2:]).long()
    # One more column takes the entries that are no key.
    columns = torch.where((lists >= 0) & (lists < capacity - start), lists + start, capacity)
    counts = columns.new_zeros(*columns.shape[:-1], capacity + 1)
    return counts.scatter_add(-1, columns, torch.ones_like(columns))[..., :capacity]


def _seen_by_blocks(spec: MaskSpec, sequence: Tensor, i: Tensor, j: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A shape with no batch and no heads shows the first sequence and head. Hidden rows may have any index."""
    sequences = len(spec.q_starts) - 1 if spec.q_starts is not None else shape[0] if len(shape) > 2 else 1
    heads = shape[1:-2]
    h = torch.arange(math.prod(heads), device=i.device).view(*heads, 1, 1)
    seen = i.new_ones((), dtype=torch.bool)
    if not spec.covered_queries or not spec.covered_keys or not sequences:
        return ~seen
    i, j = i.clamp(0, spec.covered_queries - 1), j.clamp(0, spec.covered_keys - 1)

    def fitted(name: str, blocks: Tensor, leading: tuple[int, ...]) -> Tensor:
        if len(shape) == 2:
            blocks = blocks[
                (slice(None) if spec.packed else slice(1), *[slice(1)] * (blocks.ndim - 3))[: blocks.ndim - 2]
            ]
        while blocks.ndim > len(leading) + 2 and blocks.shape[1] == 1:
            blocks = blocks[:, 0]
        if not broadcasts_to(blocks.shape[:-2], leading):
            raise MaskError(f"the {name} is for {list(blocks.shape[:-2])} sequences and heads, not for {list(leading)}")
        return blocks.expand(*leading, -1, -1).reshape(sequences, -1, *blocks.shape[-2:])

    if spec.rule_blocks is not None and spec.rule_bitmaps is not None:
        blocks = fitted("FunctionMask", spec.rule_blocks, (sequences, math.prod(heads)))
        seen = is_seen(blocks, spec.rule_bitmaps, sequence, h, i, j)
    if spec.sparse_blocks is not None:
        blocks = fitted("BlockSparseMask", spec.sparse_blocks, (sequences, *heads))
        rows, columns = blocks.shape[-2:]
        seen = seen & blocks[sequence, h, (i // spec.sparse_rows) % rows, (j // spec.sparse_columns) % columns]
    return seen


def _slopes(spec: MaskSpec, slopes: Tensor, sequence: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The slope of each batch element, head and row."""
    heads = shape[1:-2] if len(shape) > 3 else shape[:-2] if slopes.ndim == 1 and slopes.numel() > 1 else ()
    if math.prod(heads) != slopes.shape[-1]:
        raise MaskError(f"shape {list(shape)} does not have the {slopes.shape[-1]} heads of ALiBi's slopes")
    if slopes.ndim == 1 or len(slopes) == 1:
        return slopes.reshape(*heads, 1, 1)
    sequences = len(spec.q_starts) - 1 if spec.q_starts is not None else shape[0] if len(shape) > 2 else 1
    if len(slopes) != sequences:
        raise MaskError(f"ALiBi has slopes for {len(slopes)} sequences, but there are {sequences}")
    if spec.packed:
        return slopes[sequence[:, 0]].T.reshape(*heads, -1, 1)
    return slopes.reshape(-1, *heads, 1, 1)


def _onto_cache_rows(scores: Tensor, block_tables: Tensor, page_size: int, sequence: Tensor, rows: int) -> Tensor:
    """Moves columns from positions in a sequence to rows of the cache.

    Several positions may name one row, so they meet in a log-sum-exp: unused table entries then weigh nothing,
    and a page that a sequence lists twice counts twice, as it does in attention.
    """
    hidden = scores.new_full((*scores.shape[:-1], rows), -math.inf)
    if not block_tables.numel():
        return hidden
    position = torch.arange(scores.shape[-1], device=scores.device)
    page = block_tables[sequence, position // page_size].long().clamp(0, rows // page_size - 1)
    row = (page * page_size + position % page_size).expand(scores.shape)
    peak = hidden.scatter_reduce(-1, row, scores.detach(), "amax")
    shifted = scores - peak.masked_fill(peak.isneginf(), 0).gather(-1, row)
    weight = torch.zeros_like(peak).scatter_add(-1, row, shifted.exp())
    return peak + weight.clamp(min=0.5).log()  # A weight is 0, where the peak is -inf, or else at least 1.
