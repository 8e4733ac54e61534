"""Finding K and V, through the page table if there is one. Every kernel reaches them by `key_rows`."""

import triton
import triton.language as tl

from attn.backends.triton.common.arguments import CallParams, View
from attn.backends.triton.common.hidden import reveal
from attn.backends.triton.common.numerics import clamp
from attn.backends.triton.common.rows import Rows, address, rows_at
from attn.backends.triton.common.sequence import Head, Sequence


@triton.jit
def key_slots(call: CallParams, sequence: Sequence, keys: tl.tensor, present: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Indices into the first two dimensions of K and V: (batch, row) or (page, row of the page)."""
    columns = sequence.first_column + keys
    if call.tables.block_tables is None:
        outer, inner = sequence.batch, columns
    else:
        table = call.tables.block_tables + sequence.number.to(tl.int64) * reveal(call.tables.block_tables_stride)
        pages = tl.load(table + columns // call.tables.page_size, present, 0)
        outer, inner = clamp(pages, 0, reveal(call.sizes.pages) - 1), columns % call.tables.page_size
    return outer, inner


@triton.jit
def key_rows(call: CallParams, view: View, sequence: Sequence, head: Head, keys: tl.tensor, present: tl.tensor) -> Rows:
    """Rows of `call.key` or `call.value`."""
    outer, inner = key_slots(call, sequence, keys, present)
    return rows_at(view, address(view, outer, inner, head.group, head.kv), present)
