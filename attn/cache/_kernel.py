"""The fused write: RoPE, quantization and the store by slot, for Q, K and V in one launch.

A program takes a few heads of one token's query, key or value, as a tile [head, group, feature of the group].
A token that cannot land leaves its cause in `notes`, for `attn.core.lost_writes` to raise.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn.backends.triton.common.arguments import View, view_of
from attn.backends.triton.common.hidden import hide, reveal, unspecialised
from attn.backends.triton.common.launch import Tiles, launch
from attn.backends.triton.common.numerics import INFINITY, narrow, widen
from attn.backends.triton.common.rows import address
from attn.cache._job import Destinations, Job, Transfer
from attn.cache._torch import ENCODING_OF_DTYPE
from attn.core import lost_writes, quantized
from attn.core.arithmetic import ceil_div
from attn.core.lost_writes import Cause

TILE_ELEMENTS = 1024
SETTINGS = Tiles(block_m=1, block_n=1, warps=2, stages=1)
# The earlier tokens whose slots a token compares with its own. To ask them all would take quadratic time.
NEIGHBOURS = tl.constexpr(256)
EMPTY_SCALE = tl.constexpr(quantized.EMPTY_SCALE)
SLOT, SHARED_SLOT, LENGTH, SCALE, NAN, RANGE = (
    tl.constexpr(cause.value)
    for cause in (Cause.SLOT, Cause.SHARED_SLOT, Cause.LENGTH, Cause.SCALE, Cause.NAN, Cause.RANGE)
)


class Codes(NamedTuple):
    lowest: tl.constexpr
    highest: tl.constexpr
    floating: tl.constexpr
    per_byte: tl.constexpr
    fitted: tl.constexpr


class Part(NamedTuple):
    source: View
    target: View
    scale: View | None
    shift: View | None
    codes: Codes  # None, like `scale`, for a cache of numbers
    target_rows: int  # hidden: the page size
    target_batch: int  # hidden: the pages
    heads: tl.constexpr  # in a group of heads
    all_heads: tl.constexpr
    groups: tl.constexpr  # of features, each with its own coefficients
    width: tl.constexpr  # of such a group
    block_heads: tl.constexpr
    block_groups: tl.constexpr
    block_width: tl.constexpr


class Turn(NamedTuple):
    frequencies: Tensor
    magnitude: float
    pairs: tl.constexpr
    interleaved: tl.constexpr
    first_feature: tl.constexpr


def write(job: Job) -> None:
    assert job.key.source is not None
    batch, rows = job.key.source.shape[:2]
    parts = [_part_of(transfer) for transfer in (job.query, job.key, job.value)]
    programs = [0 if part is None else ceil_div(part.all_heads.value, part.block_heads.value) for part in parts]
    frequencies, interleaved, first_feature, magnitude = job.rotation
    turn = None
    if frequencies is not None:
        turn = Turn(
            frequencies,
            unspecialised(magnitude),
            *map(tl.constexpr, (frequencies.shape[0], interleaved, first_feature)),
        )
    sequences = 0 if job.places.k_lengths is None else job.places.k_lengths.shape[0]
    arguments = *parts, job.places, turn, lost_writes.notes(), hide(rows), hide(sequences), *programs
    launch(write_kv_kernel, batch * rows * sum(programs), SETTINGS, *arguments)


def _part_of(transfer: Transfer) -> Part | None:
    source, target, scale, shift, fitted = transfer
    if source is None or target is None:
        return None
    codes: Any = None
    groups = 1
    if scale is not None:
        dtype, lowest, highest, per_byte = ENCODING_OF_DTYPE[target.dtype]
        codes = Codes(*map(tl.constexpr, (lowest, highest, dtype.is_floating_point, per_byte, fitted)))
        target, groups = target.view(torch.uint8), scale.shape[-1]
    _, _, head_groups, heads, features = source.shape
    all_heads, width = head_groups * heads, features // groups
    block_groups, block_width = _power_of_two(groups), _power_of_two(width)
    block_heads = min(_power_of_two(all_heads), ceil_div(TILE_ELEMENTS, block_groups * block_width))
    sizes = heads, all_heads, groups, width, block_heads, block_groups, block_width
    return Part(
        view_of(source),
        view_of(target),
        None if scale is None else view_of(scale),
        None if shift is None else view_of(shift),
        codes,
        hide(target.shape[1]),
        hide(target.shape[0]),
        *map(tl.constexpr, sizes),
    )


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def write_kv_kernel(
    query: Part,
    key: Part,
    value: Part,
    places: Destinations,
    turn: Turn,
    notes: tl.tensor,
    hidden_rows: tl.int64,
    hidden_sequences: tl.int64,
    query_programs: tl.constexpr,
    key_programs: tl.constexpr,
    value_programs: tl.constexpr,
) -> None:
    """A part that is None has no programs. Triton 3.6 cannot ask `is None` of a record that holds a None."""
    programs: tl.constexpr = query_programs + key_programs + value_programs
    token, block = tl.program_id(0) // programs, tl.program_id(0) % programs
    rows = reveal(hidden_rows)
    slot, position = locate(places, token, reveal(hidden_sequences), notes)
    if block == 0:
        check_slot(key, places, token, slot, notes)
    if block < key_programs:
        move(key, block, token, rows, slot, turn, position, notes)
    elif block < key_programs + value_programs:
        if value_programs:
            move(value, block - key_programs, token, rows, slot, None, position, notes)
    elif query_programs:
        move(query, block - key_programs - value_programs, token, rows, token.to(tl.int64), turn, position, notes)


@triton.jit
def note(notes: tl.tensor, cause: tl.constexpr, lost: tl.tensor) -> None:
    """Of a tile, the threads that lost something store, which spares a reduction."""
    tl.store(notes + cause + tl.zeros_like(lost.to(tl.int32)), 1, lost)


@triton.jit
def check_slot(key: Part, places: Destinations, token: tl.tensor, slot: tl.tensor, notes: tl.tensor) -> None:
    capacity = reveal(key.target_batch).to(tl.int64) * reveal(key.target_rows)
    note(notes, SLOT, (slot < -1) | (slot >= capacity))
    if places.slots is not None:
        earlier = token - 1 - tl.arange(0, NEIGHBOURS)
        shared = tl.load(places.slots + earlier, earlier >= 0, -1) == slot
        note(notes, SHARED_SLOT, shared & (slot >= 0) & (slot < capacity))


@triton.jit
def locate(
    places: Destinations, token: tl.tensor, sequences: tl.tensor, notes: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The token's slot, which may lie outside the cache, and its position."""
    if places.slots is not None:
        slot = tl.load(places.slots + token).to(tl.int64)
        position = slot
    else:
        sequence, end = sequences * 0, sequences
        while end - sequence > 1:
            middle = (sequence + end) // 2
            reached = tl.load(places.q_starts + middle) <= token
            sequence, end = tl.where(reached, middle, sequence), tl.where(reached, end, middle)
        first_token, end_token = tl.load(places.q_starts + sequence), tl.load(places.q_starts + sequence + 1)
        owned = (first_token <= token) & (token < end_token)
        length = tl.load(places.k_lengths + sequence).to(tl.int64)
        position = length + token - end_token
        slot = tl.load(places.k_starts + sequence) + position
        fits = (position >= 0) & (slot < tl.load(places.k_starts + sequence + 1))
        note(notes, LENGTH, owned & (fits == 0) & ((length != 0) | (end_token - first_token != 1)))
        slot = tl.where(owned & fits, slot, -1)
        if places.first_positions is not None:
            position += tl.load(places.first_positions + sequence)
        position = tl.where(owned, position, 0)
    if places.positions is not None:
        position = tl.load(places.positions + token).to(tl.int64)
    return slot, position


@triton.jit
def move(
    part: Part,
    block: tl.tensor,
    token: tl.tensor,
    rows: tl.tensor,
    slot: tl.tensor,
    turn: Turn,
    position: tl.tensor,
    notes: tl.tensor,
) -> None:
    page_size = reveal(part.target_rows).to(tl.int64)
    if (slot >= 0) & (slot < reveal(part.target_batch) * page_size):
        page, row = slot // page_size, slot % page_size
        head = block * part.block_heads + tl.arange(0, part.block_heads)[:, None, None]
        feature, in_head = features_of(part, part.width, part.block_width)
        inside = (head < part.all_heads) & in_head

        source = head_start(part.source, token // rows, token % rows, head, part.heads)
        x = load_wide(source + feature * part.source.last_stride, inside)
        if turn is not None:
            x = rotate(x, source, part.source.last_stride, feature, inside, turn, position)
        if part.codes is None:
            target = head_start(part.target, page, row, head, part.heads)
            tl.store(target + feature * part.target.last_stride, convert(x, target.dtype.element_ty), inside)
        else:
            store_codes(part, x.to(tl.float32), inside, page, row, head, notes)


@triton.jit
def features_of(part: Part, width: tl.constexpr, block_width: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The columns of a row whose groups have `width` each, and which of them exist."""
    group, column = tl.arange(0, part.block_groups)[None, :, None], tl.arange(0, block_width)[None, None, :]
    return (group * width + column).to(tl.int64), (group < part.groups) & (column < width)


@triton.jit
def head_start(view: View, batch: tl.tensor, row: tl.tensor, head: tl.tensor, heads: tl.constexpr) -> tl.tensor:
    return address(view, batch, row, head // heads, head % heads)


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, mask, 0.0)
    if x.dtype != tl.float64:
        x = widen(x)
    return x


@triton.jit
def convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype != tl.float64:
        x = narrow(x.to(tl.float32), dtype)
    return x.to(dtype)


@triton.jit
def rotate(
    x: tl.tensor,
    source: tl.tensor,
    stride: tl.tensor,
    feature: tl.tensor,
    inside: tl.tensor,
    turn: Turn,
    position: tl.tensor,
) -> tl.tensor:
    """Each feature loads its partner, so that the tile keeps the order in which it is stored."""
    index = feature - turn.first_feature
    turned = (index >= 0) & (index < 2 * turn.pairs)
    if turn.interleaved:
        pair, leads = index >> 1, (index & 1) == 0
        partner = tl.where(leads, feature + 1, feature - 1)
    else:
        leads = index < turn.pairs
        pair, partner = tl.where(leads, index, index - turn.pairs), feature + tl.where(leads, turn.pairs, -turn.pairs)
    other = load_wide(source + partner * stride, inside & turned)
    tl.debug_barrier()  # In place, no thread may store a feature before its partner's thread has read it.
    frequency = tl.load(turn.frequencies + pair, turned, 0.0)
    angle = position.to(frequency.dtype) * frequency
    cos, sin = tl.cos(angle) * turn.magnitude, tl.sin(angle) * turn.magnitude
    return tl.where(turned, x * cos + other * tl.where(leads, -sin, sin), x)


@triton.jit
def store_codes(
    part: Part, x: tl.tensor, inside: tl.tensor, page: tl.tensor, row: tl.tensor, head: tl.tensor, notes: tl.tensor
) -> None:
    """The rules of `encode` and `losses` in `attn.core.quantized`, with the coefficients as they are stored."""
    group, is_group = features_of(part, 1, 1)
    listed = (head < part.all_heads) & is_group
    if part.codes.fitted:
        scale, shift = fit(part, x, inside, notes)
    else:
        scale, shift = None, None
    scale = exchange(part, part.scale, scale, page, row, head, group, listed)
    if not part.codes.fitted and not part.codes.floating:
        note(notes, NAN, inside & (x != x) & (tl.abs(scale) < INFINITY))
    if part.shift is not None:
        x -= exchange(part, part.shift, shift, page, row, head, group, listed)
    if not part.codes.fitted:
        usable = (tl.abs(scale) > EMPTY_SCALE) & (tl.abs(scale) < INFINITY)
        note(notes, SCALE, inside & (tl.abs(x) > 0) & (usable == 0))
    steps = divide(x, tl.where(scale == 0, 1.0, scale))
    bounded = tl.where(steps == steps, tl.minimum(tl.maximum(steps, part.codes.lowest), part.codes.highest), 0.0)
    if part.codes.floating:  # noqa: SIM108
        codes = tl.where(steps == steps, e4m3_bits(bounded), 0x7F)
    else:
        codes = nearest_integer(bounded)
    if part.codes.per_byte == 2:
        low, high = tl.split(tl.reshape(codes, part.block_heads, part.block_groups, part.block_width // 2, 2))
        codes = low | high << 4
    byte, in_head = features_of(part, part.width // part.codes.per_byte, part.block_width // part.codes.per_byte)
    target = head_start(part.target, page, row, head, part.heads) + byte * part.target.last_stride
    tl.store(target, codes.to(tl.uint8), (head < part.all_heads) & in_head)


@triton.jit
def stays_finite(x: tl.tensor, view: View) -> tl.tensor:
    """In the view's dtype."""
    return tl.abs(widen(narrow(x, view.pointer.dtype.element_ty))) < INFINITY  # type: ignore[attr-defined]


@triton.jit
def fit(part: Part, x: tl.tensor, inside: tl.tensor, notes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each group's scale and shift. A GPU's maximum skips NaN, which must reach the scale to stay visible."""
    if part.shift is None:
        step = divide(tl.max(tl.where(inside, tl.abs(x), 0.0), 2, keep_dims=True), part.codes.highest)
        shift = step * 0
    else:
        low = tl.min(tl.where(inside, x, INFINITY), 2, keep_dims=True)
        high = tl.max(tl.where(inside, x, -INFINITY), 2, keep_dims=True)
        step = divide(high - low, part.codes.highest - part.codes.lowest)
        shift = low - step * part.codes.lowest
    is_finite = tl.max((inside & ((tl.abs(x) < INFINITY) == 0)).to(tl.int32), 2, keep_dims=True) == 0
    is_held = stays_finite(step, part.scale)
    if part.shift is not None:
        is_held &= stays_finite(shift, part.shift)
    note(notes, RANGE, inside & is_finite & (is_held == 0))
    # Not a global: Triton compares those with themselves to detect changes, and a NaN never matches.
    return tl.where(is_finite & is_held, step, float("nan")), shift


@triton.jit
def exchange(
    part: Part,
    view: View,
    fitted: tl.tensor,
    page: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    group: tl.tensor,
    listed: tl.tensor,
) -> tl.tensor:
    """Stores the coefficients if they were fitted and loads them if not. Returns what the cache holds."""
    pointers = head_start(view, page, row, head, part.heads) + group * view.last_stride
    if part.codes.fitted:
        held = narrow(fitted, pointers.dtype.element_ty)
        tl.store(pointers, held, listed)
    else:
        held = tl.load(pointers, listed, 0.0)
    return widen(held)


@triton.jit
def divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not, so that every device writes the same codes."""
    return tl.div_rn(x, tl.zeros_like(x) + divisor)


@triton.jit
def nearest_integer(x: tl.tensor) -> tl.tensor:
    """Ties go to even: adding 1.5 * 2^23 leaves no bits for a fraction."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def e4m3_bits(x: tl.tensor) -> tl.tensor:
    """Rounds numbers within +-448 to e4m3 in integers, since only some GPUs can convert to it."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = nearest_integer(tl.abs(x) * 512)
    return tl.where(tl.abs(x) < 1 / 64, subnormal, normal) | ((bits >> 24) & 0x80)
