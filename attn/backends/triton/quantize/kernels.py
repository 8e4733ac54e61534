"""Makes the operands of `attn.core.blockscaled` in one pass over Q, K and V. Importing this imports Triton."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn.backends.triton.common.arguments import BandParams, View, view_of
from attn.backends.triton.common.hidden import hide, reveal
from attn.backends.triton.common.launch import Tiles, launch
from attn.backends.triton.common.numerics import INFINITY, INTERPRETED, clamp, dot, narrow, widen
from attn.backends.triton.common.rows import address, load_tile, rows_at
from attn.core import blockscaled
from attn.core.arithmetic import ceil_div
from attn.core.blockscaled import KeyBlocks, QueryRows
from attn.core.bound import later
from attn.core.mask import MAX_LENGTH, MaskSpec
from attn.core.problem import Problem
from attn.core.target import multiprocessors_of

BLOCK = tl.constexpr(blockscaled.BLOCK)
CENTRE_SAMPLES = tl.constexpr(blockscaled.CENTRE_SAMPLES)
MOST_OFFSET = tl.constexpr(MAX_LENGTH)
SIGN_HASH = tl.constexpr(blockscaled.SIGN_HASH)
SMALLEST_SCALE = tl.constexpr(blockscaled.SMALLEST_SCALE)
WIDEST_ROTATION = tl.constexpr(blockscaled.WIDEST_ROTATION)
LARGEST_INT8 = tl.constexpr(blockscaled.LARGEST_CODE[torch.int8])
LARGEST_E4M3 = tl.constexpr(blockscaled.LARGEST_CODE[torch.float8_e4m3fn])


class QuantizeTuning(NamedTuple):
    warps: int
    stages: int = 1
    longest_run: int = 1  # of heads that one program takes in turn, loading the next while it works on this one


# By head dim. The rotation's registers leave room for few programs at once, so those must overlap their own loads.
# Triton asks for a tile at the end of a step, so a program that is alone on its multiprocessor needs three stages.
PLAIN = {64: QuantizeTuning(8), 128: QuantizeTuning(16), 256: QuantizeTuning(8)}
ROTATING = {64: QuantizeTuning(4, 2, 4), 128: QuantizeTuning(4, 2, 8), 256: QuantizeTuning(8, 3, 8)}
START_COST = 0.5  # of a program, in heads


class Tokens(NamedTuple):
    """Where each sequence's queries, or its keys, lie. The sizes are hidden."""

    starts: Tensor | None
    ends: Tensor | None
    lengths: Tensor | None
    rows: int
    sequences: int
    slots: int
    heads: int  # of all groups
    heads_per_group: int
    packed: tl.constexpr


class Reach(NamedTuple):
    """What tells which of a sequence's keys its queries see."""

    queries: Tokens
    band: BandParams
    offsets: Tensor | None
    banded: tl.constexpr


class Place(NamedTuple):
    """One sequence's tokens. Those from `first` to `end` are read, and the others count as zeros."""

    sequence: tl.tensor
    batch: tl.tensor
    start: tl.tensor
    length: tl.tensor
    first: tl.tensor
    end: tl.tensor


def quantize_keys(problem: Problem, blocks: KeyBlocks) -> None:
    query, key, value, mask = problem[:4]
    band = BandParams(*map(hide, (mask.left, mask.right, mask.offset, mask.bottom_right)))
    reach = Reach(_query_tokens(query, mask), band, mask.offsets, tl.constexpr(mask.banded))
    ends = _ends_of(mask.k_starts) if mask.k_cumulative else mask.k_ends
    tokens = _tokens(key, mask, mask.k_starts, ends, mask.k_lengths)
    slots, frame = key.shape[0] * blocks.keys.shape[3], (blocks.centres, blocks.rotation)
    _launch(_value_kernel, PLAIN, slots, tokens, value, reach, blocks.values, blocks.scales)
    _launch(_centre_kernel, PLAIN, blocks.centres.shape[0], tokens, key, reach, *frame)
    _launch(_key_kernel, ROTATING, slots, tokens, key, reach, *frame, blocks.keys, blocks.scales)


def quantize_queries(query: Tensor, blocks: KeyBlocks, mask: MaskSpec, rows: QueryRows) -> None:
    tokens = _query_tokens(query, mask)
    slots = query.shape[0] * blockscaled.slots_for(query.shape[1], mask)
    sharing = query.shape[3] // blocks.centres.shape[2]
    _launch(_query_kernel, ROTATING, slots, tokens, query, blocks.centres, blocks.rotation, hide(sharing), *rows)


def _query_tokens(query: Tensor, mask: MaskSpec) -> Tokens:
    return _tokens(query, mask, mask.q_starts, _ends_of(mask.q_starts), None)


def _ends_of(starts: Tensor | None) -> Tensor | None:
    return None if starts is None else starts.narrow(0, 1, starts.shape[0] - 1)


def _tokens(
    tensor: Tensor, mask: MaskSpec, starts: Tensor | None, ends: Tensor | None, lengths: Tensor | None
) -> Tokens:
    batches, rows, groups, heads, _ = tensor.shape
    sequences = batches if mask.q_starts is None else mask.q_starts.shape[0] - 1
    sizes: Any = map(hide, (rows, sequences, blockscaled.slots_for(rows, mask), groups * heads, heads))
    return Tokens(starts, ends, lengths, *sizes, packed=tl.constexpr(mask.packed))  # type: ignore[misc]


def _launch(
    kernel: triton.JITFunction,
    table: dict[int, QuantizeTuning],
    token_tiles: int,
    tokens: Tokens,
    tensor: Tensor,
    *others: Any,
) -> None:
    """A program for each tile of tokens and run of heads."""
    groups, heads, width = tensor.shape[2:]
    warps, stages, longest = table[width]
    run = later(_quickest_run, token_tiles, groups * heads, longest, multiprocessors_of(tensor.device))
    tiles = Tiles(blockscaled.BLOCK, width, warps, stages)
    launch(kernel, token_tiles * ceil_div(groups * heads, run), tiles, tokens, hide(run), view_of(tensor), *others)


def _quickest_run(token_tiles: int, heads: int, longest: int, multiprocessors: int) -> int:
    """Long runs start fewer programs, but may leave the last wave of them nearly empty."""
    runs = range(1, min(longest, heads) + 1)
    return min(runs, key=lambda run: ceil_div(token_tiles * ceil_div(heads, run), multiprocessors) * (run + START_COST))


@triton.jit
def _centre_kernel(
    tokens: Tokens, run: tl.tensor, key: View, reach: Reach, centres: tl.tensor, rotation: tl.tensor
) -> None:
    """Also leaves the rotation for the other kernels, which load it faster than they could work it out."""
    to = _matrix_at(rotation, key.width)
    matrix = narrow(_hadamard(to.shape[0]), rotation.dtype.element_ty)
    tl.store(to, matrix, tl.program_id(0) == 0)
    sequence, head, _ = _split_program(tokens, run)
    place = _within_reach(_place(tokens, sequence), reach)
    step = tl.maximum(tl.cdiv(place.end - place.first, CENTRE_SAMPLES), 1)
    samples = place.first + tl.arange(0, CENTRE_SAMPLES) * step
    present = (samples < place.end)[:, None]
    keys = _rotate(_load(tokens, key, place, head, samples), matrix)
    lowest = tl.min(tl.where(present, keys, INFINITY), 0)
    highest = tl.max(tl.where(present, keys, -INFINITY), 0)
    inner = present & (keys > lowest[None, :]) & (keys < highest[None, :])
    count = tl.sum(inner.to(tl.float32), 0)
    mean = tl.sum(tl.where(inner, keys, 0.0), 0) / tl.maximum(count, 1.0)
    centre = tl.where(count > 0, mean, tl.minimum(tl.maximum(lowest, 0.0), highest))
    centres += _flat_head(tokens, sequence, head) * key.width
    tl.store(centres + tl.arange(0, key.width), tl.where(place.end > place.first, centre, 0.0))


@triton.jit
def _key_kernel(
    tokens: Tokens,
    run: tl.tensor,
    key: View,
    reach: Reach,
    centres: tl.tensor,
    rotation: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
) -> None:
    token_tile, first_head, end_head = _split_program(tokens, run)
    place, first, slot = _locate_block(tokens, token_tile)
    place = _within_reach(place, reach)
    if first < place.length:
        rows, dims = tl.arange(0, BLOCK), tl.arange(0, key.width)
        matrix = tl.load(_matrix_at(rotation, key.width))
        for head in range(first_head, end_head):
            centre = tl.load(centres + _flat_head(tokens, place.sequence, head) * key.width + dims)
            rotated = _rotate(_load(tokens, key, place, head, first + rows), matrix)
            centred = tl.where(_is_read(place, first + rows)[:, None], rotated - centre[None, :], 0.0)
            index = _flat_head(tokens, place.batch, head) * reveal(tokens.slots) + slot
            _store_block(centred, codes, rows[:, None] * key.width + dims[None, :], scales, index)


@triton.jit
def _value_kernel(
    tokens: Tokens, run: tl.tensor, value: View, reach: Reach, codes: tl.tensor, scales: tl.tensor
) -> None:
    token_tile, head, _ = _split_program(tokens, run)
    place, first, slot = _locate_block(tokens, token_tile)
    place = _within_reach(place, reach)
    if first < place.length:
        rows, dims = tl.arange(0, BLOCK), tl.arange(0, value.width)
        numbers = widen(_load(tokens, value, place, head, first + (rows & ~14 | (rows & 12) >> 1 | (rows & 2) << 2)))
        index = _flat_head(tokens, place.batch, head) * reveal(tokens.slots) + slot
        _store_block(numbers, codes, rows[:, None] + dims[None, :] * BLOCK, scales + tl.num_programs(0), index)


@triton.jit
def _store_block(numbers: tl.tensor, codes: tl.tensor, offsets: tl.tensor, scales: tl.tensor, index: tl.tensor) -> None:
    scale = _scale(tl.max(_magnitude(numbers)), codes.dtype.element_ty)
    tl.store(scales + index, scale)
    tl.store(codes + index * numbers.numel + offsets, _encode(numbers * (1.0 / scale), codes.dtype.element_ty))


@triton.jit
def _query_kernel(
    tokens: Tokens,
    run: tl.tensor,
    query: View,
    centres: tl.tensor,
    rotation: tl.tensor,
    sharing: tl.tensor,
    codes: tl.tensor,
    terms: tl.tensor,
) -> None:
    token_tile, first_head, end_head = _split_program(tokens, run)
    place, first, _ = _locate_block(tokens, token_tile)
    if first < place.length:
        queries, dims = first + tl.arange(0, BLOCK), tl.arange(0, query.width)
        present = queries < place.length
        matrix = tl.load(_matrix_at(rotation, query.width))
        centres += place.sequence.to(tl.int64) * (reveal(tokens.heads) // reveal(sharing)) * query.width
        for head in range(first_head, end_head):
            centre = tl.load(centres + head // reveal(sharing) * query.width + dims)
            rotated = _rotate(_load(tokens, query, place, head, queries), matrix)
            shift = tl.sum(rotated * centre[None, :], 1)
            scale = _scale(tl.max(_magnitude(rotated), 1), codes.dtype.element_ty)
            rows = _flat_head(tokens, place.batch, head) * reveal(tokens.rows) + place.start + queries
            tl.store(terms + 2 * rows[:, None] + tl.arange(0, 2)[None, :], tl.join(scale, shift), present[:, None])
            encoded = _encode(rotated * (1.0 / scale)[:, None], codes.dtype.element_ty)
            tl.store(codes + rows[:, None] * query.width + dims[None, :], encoded, present[:, None])


@triton.jit
def _split_program(tokens: Tokens, run: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile of tokens, the first head and the one past the last. Heads vary fastest, as they do in memory."""
    runs = tl.cdiv(reveal(tokens.heads), reveal(run))
    first = tl.program_id(0) % runs * reveal(run)
    return tl.program_id(0) // runs, first, tl.minimum(first + reveal(run), reveal(tokens.heads))


@triton.jit
def _flat_head(tokens: Tokens, outer: tl.tensor, head: tl.tensor) -> tl.tensor:
    return outer.to(tl.int64) * reveal(tokens.heads) + head


@triton.jit
def _locate_block(tokens: Tokens, token_tile: tl.tensor) -> tuple[Place, tl.tensor, tl.tensor]:
    """The place, the block's first token there, and its slot. An unowned slot starts past the end."""
    sequence, slot = token_tile // reveal(tokens.slots), token_tile % reveal(tokens.slots)
    block = slot
    if tokens.packed:
        beyond = reveal(tokens.sequences)
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = _start(tokens, middle) // BLOCK + middle <= slot
            sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
        block -= _start(tokens, sequence) // BLOCK + sequence
    return _place(tokens, sequence), tl.where(block < 0, reveal(tokens.rows), block * BLOCK), slot


@triton.jit
def _start(tokens: Tokens, sequence: tl.tensor) -> tl.tensor:
    start = sequence * 0
    if tokens.starts is not None:
        start = clamp(tl.load(tokens.starts + sequence), 0, reveal(tokens.rows))
    return start


@triton.jit
def _place(tokens: Tokens, sequence: tl.tensor) -> Place:
    """Clamps as the CUDA kernels' mask.cuh does."""
    start, end = _start(tokens, sequence), reveal(tokens.rows).to(tl.int64)
    if tokens.ends is not None:
        end = tl.load(tokens.ends + sequence).to(tl.int64)
    if tokens.lengths is not None:
        wanted = tl.load(tokens.lengths + sequence).to(tl.int64)
        if tokens.starts is not None:
            wanted += tl.load(tokens.starts + sequence)
        end = tl.minimum(end, wanted)
    length = clamp(end, start, reveal(tokens.rows)).to(tl.int32) - start
    return Place(sequence, sequence * 0 if tokens.packed else sequence, start, length, length * 0, length)


@triton.jit
def _within_reach(place: Place, reach: Reach) -> Place:
    first, end = place.first, place.end
    if reach.banded:
        queries = _place(reach.queries, place.sequence).length
        offset = (place.length - queries) * reveal(reach.band.bottom_right) + reveal(reach.band.offset)
        if reach.offsets is not None:
            offset += clamp(tl.load(reach.offsets + place.sequence), -MOST_OFFSET, MOST_OFFSET)
        first = clamp(offset - reveal(reach.band.left), 0, place.length)
        end = clamp(queries + offset + reveal(reach.band.right), first, place.length)
    return Place(place.sequence, place.batch, place.start, place.length, first, end)


@triton.jit
def _is_read(place: Place, rows: tl.tensor) -> tl.tensor:
    return (rows >= place.first) & (rows < place.end)


@triton.jit
def _load(tokens: Tokens, view: View, place: Place, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    per_group = reveal(tokens.heads_per_group)
    pointers = address(view, place.batch, place.start + rows, head // per_group, head % per_group)
    return load_tile(rows_at(view, pointers, _is_read(place, rows)), tl.arange(0, view.width))


@triton.jit
def _matrix_at(rotation: tl.tensor, head_dim: tl.constexpr) -> tl.tensor:
    width: tl.constexpr = min(head_dim, WIDEST_ROTATION)
    return rotation + tl.arange(0, width)[:, None] * width + tl.arange(0, width)[None, :]


@triton.jit
def _hadamard(width: tl.constexpr) -> tl.tensor:
    i, j = tl.arange(0, width)[:, None], tl.arange(0, width)[None, :]
    common = i & j
    parity = 0x6996 >> ((common ^ common >> 4) & 15)  # the constant lists the parities of 0 to 15
    return tl.where(((parity ^ i * i * SIGN_HASH >> 16) & 1) == 1, -1.0, 1.0)


@triton.jit
def _rotate(tile: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """The matrix holds only 1 and -1, so the tensor cores' products are exact."""
    width: tl.constexpr = matrix.shape[0]
    runs = tl.reshape(tile, (tile.shape[0] * tile.shape[1] // width, width))
    return tl.reshape(dot(runs, matrix, None, "ieee"), tile.shape) * width**-0.5


@triton.jit
def _magnitude(x: tl.tensor) -> tl.tensor:
    """As bits, whose maximum keeps a NaN that a maximum of floats would drop."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale(magnitude: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    scale = magnitude.to(tl.float32, bitcast=True) * (1 / (LARGEST_INT8 if dtype == tl.int8 else LARGEST_E4M3))
    return tl.where(scale < SMALLEST_SCALE, SMALLEST_SCALE, scale)


@triton.jit
def _encode(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest code. Adding a large number leaves only the wanted bits in a float's mantissa."""
    if dtype == tl.int8:
        codes = (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)
    elif INTERPRETED:  # whose own conversion is wrong at ties and carries
        exponent = tl.maximum(_magnitude(x) >> 23, 127 - 6)
        large = ((exponent + 20) << 23).to(tl.float32, bitcast=True)
        steps = (tl.abs(x) + large).to(tl.int32, bitcast=True) & 31
        bits = ((exponent - (127 - 6)) << 3) + steps | (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = bits.to(tl.int8).to(dtype, bitcast=True)
    else:
        codes = x.to(dtype)
    return codes
