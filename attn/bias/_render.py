"""A `MaskSpec` as a dense additive tensor: the one implementation of `materialize`."""

import math

import torch
from torch import Tensor

from attn.bias._checks import MaskError
from attn.core.arithmetic import broadcasts_to
from attn.core.mask import MAX_LENGTH, MaskSpec


def render(spec: MaskSpec, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """`shape` is ([batch, [groups,] [heads,]] queries, rows of K). Tables are clamped as kernels clamp them."""
    spec = MaskSpec(*(field.to(device) if isinstance(field, Tensor) else field for field in spec))  # type: ignore[arg-type]
    if math.prod(shape) == 0:
        return torch.zeros(shape, dtype=dtype, device=device)
    sequence, i, nq, owned = _locate_queries(spec, shape, device)
    capacity = _capacity(spec, shape[-1])
    start = _lookup(spec.k_starts, sequence, 0).clamp(0, capacity)
    end = (
        _lookup(spec.k_ends, sequence, capacity)
        if spec.k_lengths is None
        else start + _lookup(spec.k_lengths, sequence)
    )
    nk = (end.clamp(max=capacity) - start).clamp(min=0)

    offset = spec.offset + _lookup(spec.offsets, sequence, 0).clamp(-MAX_LENGTH, MAX_LENGTH)
    diagonal = i + offset + (nk - nq if spec.bottom_right else 0)
    j = torch.arange(capacity, device=device) - start
    visible = owned & (j >= (diagonal - spec.left).clamp(min=0)) & (j < torch.minimum(diagonal + spec.right + 1, nk))

    scores = torch.zeros((), dtype=torch.promote_types(dtype, torch.float32), device=device)
    columns = (*shape[:-1], capacity)
    if spec.keep is not None:
        visible = visible & _fitted(spec.keep, columns, spec.paged)
    if spec.bias is not None:
        scores = scores + _fitted(spec.bias, columns, spec.paged)
    if spec.slopes is not None:
        scores = scores - _slopes(spec, spec.slopes.to(scores.dtype), sequence, shape) * (diagonal - j).abs()
    scores = torch.where(visible, scores, -math.inf)
    if spec.block_tables is not None:
        scores = _onto_cache_rows(scores, spec.block_tables, spec.page_size, sequence, shape[-1])
    return scores.to(dtype).expand(shape).contiguous()


def _locate_queries(
    spec: MaskSpec, shape: tuple[int, ...], device: torch.device | str
) -> tuple[Tensor, Tensor, Tensor | int, Tensor | bool]:
    """Each row's sequence, its place in it, that sequence's queries, and whether any sequence owns the row."""
    rows = torch.arange(shape[-2], device=device)[:, None]
    if spec.q_starts is None:
        by_batch = len(shape) > 2 and (spec.ragged_keys or spec.paged or spec.offsets is not None)
        sequence = torch.arange(shape[0] if by_batch else 1, device=device)
        return sequence.view(-1, *[1] * (len(shape) - 1)), rows, shape[-2], True
    starts = spec.q_starts.long().clamp(0, shape[-2])
    last = len(starts) - 1
    sequence = (torch.searchsorted(starts, rows, right=True) - 1).clamp(0, max(last - 1, 0))
    first, end = starts[sequence], starts[(sequence + 1).clamp(max=last)]
    return sequence, rows - first, end - first, (first <= rows) & (rows < end)


def _lookup(table: Tensor | None, sequence: Tensor, default: int = 0) -> Tensor:
    return torch.full_like(sequence, default) if table is None or not len(table) else table[sequence].long()


def _capacity(spec: MaskSpec, rows: int) -> int:
    if spec.block_tables is None:
        return rows
    widths = [dense.shape[-1] for dense in (spec.bias, spec.keep) if dense is not None and dense.shape[-1:] > (1,)]
    return min([spec.block_tables.shape[1] * spec.page_size, *widths])


def _fitted(dense: Tensor, shape: tuple[int, ...], paged: bool) -> Tensor:
    if paged and dense.ndim:
        dense = dense[..., : shape[-1]]
    while dense.ndim > len(shape) and dense.shape[0] == 1:
        dense = dense[0]
    if not broadcasts_to(dense.shape, shape):
        raise MaskError(f"the tensor bias of shape {list(dense.shape)} does not broadcast to {list(shape)}")
    return dense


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
