"""The rounding of `attn.core.blockscaled` in plain PyTorch, on the operands that the kernels use. Sums are float32."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn.backends.reference.bundle import Band
from attn.backends.reference.passes import fill_as_empty
from attn.backends.reference.plan import budget_for, places_by_band
from attn.backends.reference.scores import cap_, mask_edges_
from attn.core import blockscaled
from attn.core.blockscaled import BLOCK, KeyBlocks, QueryRows
from attn.core.bound import run
from attn.core.mask import MaskSpec
from attn.core.problem import Outputs, Problem
from attn.core.tables import query_spans, seen_keys

_E4M3 = torch.float8_e4m3fn
_STORED_KEYS = [j & ~14 | (j & 12) >> 1 | (j & 2) << 2 for j in range(BLOCK)]  # which key lies at each place of V


def _step(function: Callable[..., None]) -> Callable[..., None]:
    """One step of a launch, on real tensors and with autocast off."""

    def on_real_tensors(*arguments: Any) -> None:
        with torch.no_grad(), torch.autocast(arguments[-1][0].device.type, enabled=False):
            function(*arguments)

    return functools.partial(run, on_real_tensors)


@_step
def quantize_keys(problem: Problem, blocks: KeyBlocks) -> None:
    _, key, value, mask = problem[:4]
    blocks.centres.zero_()
    for sequence, (queries, (start, length), offset) in enumerate(problem.read_tables()):
        if length == 0:
            continue
        batch, slot = _first_slot(mask, sequence, start)
        slots = slice(slot, slot + math.ceil(length / BLOCK))
        seen = seen_keys(mask, queries[1], length, offset)
        rows = slice(start + seen.start, start + seen.stop)
        keys, values = (tensor[batch, rows].movedim(0, 2).float() for tensor in (key, value))
        if seen:
            keys = _rotate(keys)
            blocks.centres[sequence] = centre = _centre(keys)
            keys = keys - centre[..., None, :]
        keys, values = _in_blocks(keys, seen, length), _in_blocks(values, seen, length)[..., _STORED_KEYS, :].mT
        for numbers, codes, scales in zip((keys, values), blocks[:2], blocks.scales, strict=True):
            encoded, scales[batch, :, :, slots] = _encode(numbers.flatten(-2), codes.dtype)
            codes[batch, :, :, slots] = encoded.view(numbers.shape)


@_step
def quantize_queries(problem: Problem, blocks: KeyBlocks, rows: QueryRows) -> None:
    query, mask = problem.query, problem.mask
    centres = blocks.centres.repeat_interleave(query.shape[3] // blocks.centres.shape[2], 2)
    for sequence, (start, length) in enumerate(query_spans(mask, len(centres), query.shape[1])):
        batch, own = 0 if mask.packed else sequence, slice(start, start + length)
        rotated = _rotate(query[batch, own].movedim(0, 2).float())
        rows.codes[batch, :, :, own], rows.terms[batch, :, :, own, 0] = _encode(rotated, rows.codes.dtype)
        rows.terms[batch, :, :, own, 1] = (rotated * centres[sequence, :, :, None]).sum(-1)


def attend(problem: Problem, rows: QueryRows | None, blocks: KeyBlocks, outputs: Outputs) -> None:
    if rows is None:
        quantize_queries(problem, blocks, rows := blockscaled.empty_query_rows(problem.query, blocks.keys.dtype))
    _attend(problem, rows, blocks, outputs)


@_step
def _attend(problem: Problem, rows: QueryRows, blocks: KeyBlocks, outputs: Outputs) -> None:
    by_band = places_by_band(problem)  # which checks the tables, before anything is written
    fill_as_empty(problem, outputs)
    groups, heads = problem.query.shape[2:4]
    budget = budget_for(problem.query.device).operands
    for band, places in by_band.items():
        step = max(1, budget // (heads * max(band.keys, BLOCK)))
        for (sequence, first_row, first_key), group in itertools.product(zip(*places, strict=True), range(groups)):
            batch, slot = _first_slot(problem.mask, sequence, first_key)
            keys, values, scales = (part[..., batch, group, :, slot:, :, :] for part in _with_equal_ranks(blocks))
            for queries in (band.rows[first : first + step] for first in range(0, len(band.rows), step)):
                own = slice(first_row + queries.start, first_row + queries.stop)
                codes, terms = (part[batch, group, :, own] for part in rows)
                sinks = None if problem.sinks is None else problem.sinks.view(groups, heads, 1)[group]
                out, lse = _attend_rows(problem, band, queries, codes, terms, (keys, values, *scales), sinks)
                outputs.out[batch, own, group] = out.movedim(1, 0)
                if outputs.lse is not None:
                    outputs.lse[batch, group, :, own] = lse


def _attend_rows(
    problem: Problem,
    band: Band,
    queries: range,
    codes: Tensor,
    terms: Tensor,
    sequence: tuple[Tensor, ...],
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Works in [KV head, block, query of any head that shares it, key]."""
    seen = band.keys_of(queries)
    span = range(seen.start // BLOCK, math.ceil(seen.stop / BLOCK))
    keys, values, key_scales, value_scales = (part[:, span.start : span.stop].float() for part in sequence)
    heads, kv_heads = len(codes), len(keys)
    codes, terms = (part.float().reshape(kv_heads, 1, -1, part.shape[-1]) for part in (codes, terms))

    scores = (codes @ keys.mT).mul_(terms[..., :1] * key_scales).add_(terms[..., 1:]).mul_(problem.scale)
    if problem.softcap is not None:
        cap_(scores, problem.softcap)
    for index, block in enumerate(span):
        tile = scores[:, index].unflatten(1, (-1, len(queries)))
        mask_edges_(tile, band, queries, range(block * BLOCK, (block + 1) * BLOCK))
        tile[..., band.keys - block * BLOCK :] = -math.inf

    block_max = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).min)
    steps = scores.sub_(block_max).mul_(blockscaled.CODES_PER_DOUBLING / math.log(2)).add_(blockscaled.TOP_CODE)
    probabilities = steps.relu_().round_().to(torch.uint8).view(_E4M3).float()
    row_max = block_max.amax(1, keepdim=True)
    weights = (block_max - row_max).exp_() / blockscaled.LARGEST_CODE[_E4M3]
    total = (probabilities.sum(-1, keepdim=True) * weights).sum(1)
    out = (probabilities[..., _STORED_KEYS] @ values.mT).mul_(weights * value_scales).sum(1) / total
    out, lse = out.view(heads, len(queries), -1), (row_max[:, 0] + total.log()).view(heads, -1)
    if sinks is None:
        return out, lse
    return out * torch.sigmoid(lse - sinks)[..., None], torch.logaddexp(lse, sinks)


def _with_equal_ranks(blocks: KeyBlocks) -> tuple[Tensor, Tensor, Tensor]:
    return blocks.keys, blocks.values, blocks.scales[..., None, None]


def _first_slot(mask: MaskSpec, sequence: int, first_key: int) -> tuple[int, int]:
    """The batch element, and the slot there."""
    return (0, first_key // BLOCK + sequence) if mask.packed else (sequence, 0)


def _rotation(width: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < width:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    signs = 1 - 2 * (torch.arange(width, device=device) ** 2 * blockscaled.SIGN_HASH >> 16 & 1)
    return signs[:, None] * matrix


def _rotate(x: Tensor) -> Tensor:
    width = min(x.shape[-1], blockscaled.WIDEST_ROTATION)
    return (x.unflatten(-1, (-1, width)) @ _rotation(width, x.device).float()).flatten(-2) * width**-0.5


def _centre(keys: Tensor) -> Tensor:
    samples = keys[..., :: math.ceil(keys.shape[-2] / blockscaled.CENTRE_SAMPLES), :]
    lowest, highest = samples.aminmax(dim=-2, keepdim=True)
    inner = (samples > lowest) & (samples < highest)
    count = inner.sum(-2)
    return torch.where(count > 0, samples.where(inner, 0).sum(-2) / count, lowest.relu().minimum(highest).squeeze(-2))


def _in_blocks(x: Tensor, seen: range, length: int) -> Tensor:
    """From the rows that are `seen` of a sequence of `length`."""
    after = length - seen.stop + -length % BLOCK
    return torch.nn.functional.pad(x, (0, 0, seen.start, after)).unflatten(-2, (-1, BLOCK))


def _encode(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes, and the scale of each run along the last dimension."""
    scale = (x.abs().amax(-1) * (1 / blockscaled.LARGEST_CODE[dtype])).clamp_(min=blockscaled.SMALLEST_SCALE)
    steps = x * scale.reciprocal()[..., None]
    return (steps.round_() if dtype is torch.int8 else steps).to(dtype), scale
