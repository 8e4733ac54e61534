"""Reading a mask that is held by blocks, and hiding the scores of a tile that it covers in part."""

import triton
import triton.language as tl

from attn.backends.triton.common.arguments import Blocks, CallParams
from attn.backends.triton.common.hidden import reveal, reveal_wide
from attn.backends.triton.common.numerics import INFINITY, clamp
from attn.backends.triton.common.sequence import Head, Sequence

WORD = tl.constexpr(32)  # bits: half of a bitmap's word, which is what a register holds


@triton.jit
def load_blocks(
    blocks: Blocks, number: tl.tensor, head: Head, own: tl.tensor, other: tl.tensor, transposed: tl.constexpr
) -> tl.tensor:
    """The entries at query block `own` and key block `other`, or the reverse. Clamping also broadcasts."""
    row = clamp(other if transposed else own, 0, reveal(blocks.last_row))
    column = clamp(own if transposed else other, 0, reveal(blocks.last_column))
    pointer = blocks.pointer + number * reveal_wide(blocks.sequence_stride)
    pointer += head.group * reveal_wide(blocks.group_stride) + head.query * reveal_wide(blocks.head_stride)
    return tl.load(pointer + row * reveal_wide(blocks.row_stride) + column * reveal_wide(blocks.column_stride)).to(
        tl.int32
    )


@triton.jit
def hide_blocks(
    call: CallParams,
    sequence: Sequence,
    head: Head,
    scores: tl.tensor,
    own: tl.tensor,
    tile: tl.tensor,
    offsets: tl.tensor,
    transposed: tl.constexpr,
) -> tl.tensor:
    """Of queries `own` and the keys at `offsets` in `tile`, or the reverse. Each of `own` loads its bits as words."""
    first = tile * offsets.numel
    if call.rule is not None and call.bitmaps is not None:
        bitmaps = call.bitmaps.to(tl.pointer_type(tl.int32)) + (own & call.rule.rows - 1) * 2
        words = tl.zeros(scores.shape, tl.int32)
        for strip in tl.static_range((offsets.numel + WORD - 1) // WORD):
            start = first + strip * WORD
            entry = load_blocks(
                call.rule, sequence.number, head, own // call.rule.rows, start // call.rule.rows, transposed
            )
            word = tl.load(bitmaps + (entry.to(tl.int64) * 2 + transposed) * (2 * call.rule.rows) + start // WORD % 2)
            words = tl.where(offsets >= strip * WORD, word >> start % WORD, words)
        scores = tl.where((words >> offsets % WORD) & 1 != 0, scores, -INFINITY)
    if call.sparse is not None:
        own_size: tl.constexpr = call.sparse.columns if transposed else call.sparse.rows
        size: tl.constexpr = call.sparse.rows if transposed else call.sparse.columns
        flags = tl.zeros(own.shape, tl.int32)
        for bit in tl.static_range(most_blocks(offsets.numel, size)):
            flags |= (
                load_blocks(call.sparse, sequence.number, head, own // own_size, first // size + bit, transposed) << bit
            )
        bits = offsets // size if offsets.numel % size == 0 else (first % size + offsets) // size
        scores = tl.where((flags >> bits) & 1 != 0, scores, -INFINITY)
    return scores


@triton.constexpr_function
def most_blocks(tile: int, size: int) -> int:
    """That one of the tiles of this width can touch."""
    aligned = tile % size == 0 or size % tile == 0
    return (tile + size - 1) // size + (not aligned)
