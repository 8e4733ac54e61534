"""The rule of `attn.core.dropout`, in Triton."""

import triton
import triton.language as tl

from attn.backends.triton.common.arguments import CallParams
from attn.backends.triton.common.hidden import reveal
from attn.backends.triton.common.sequence import Head, Sequence, stream_of
from attn.core import dropout

MIX_1 = tl.constexpr(dropout.MIX_1)
MIX_2 = tl.constexpr(dropout.MIX_2)


@triton.jit
def drop(
    call: CallParams, sequence: Sequence, head: Head, tile: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Zeroes the dropped elements. The caller applies `keep_scale`, where that costs least."""
    if call.dropout is not None:
        seed = tl.load(call.dropout.seed)
        stream = stream_of(call, sequence, head).to(tl.uint32)
        rows = (sequence.first_row + queries).to(tl.uint32)
        columns = (sequence.first_column + keys).to(tl.uint32)
        row_keys = _mix(_mix(seed.to(tl.uint32) + stream) ^ rows) | 1
        column_keys = _mix(_mix((seed >> 32).to(tl.uint32) + stream) + columns) | 1
        tile = tl.where(row_keys * column_keys >= reveal(call.dropout.threshold).to(tl.uint32) << 16, tile, 0.0)
    return tile


@triton.jit
def keep_scale(call: CallParams) -> tl.tensor:
    return 1.0 if call.dropout is None else call.dropout.keep_scale


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * MIX_1
    word = (word ^ (word >> 15)) * MIX_2
    return word ^ (word >> 16)
