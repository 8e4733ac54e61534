"""`_cache.append` in one launch. As PyTorch ops it takes dozens, in each layer of a decoding step."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn.core.torch_private import current_device
from attn.integrations.flash_attn._attention import AS_IT_IS
from attn.integrations.flash_attn._cache_records import Cache, Rotary


def append(
    q: Tensor, k: Tensor, v: Tensor, cache: Cache, lengths: Tensor, rotary: Rotary | None
) -> tuple[Tensor, Tensor]:
    batch, keys, kv_heads, head_dim = k.shape
    value_dim, pages, ends = v.shape[3], cache.pages, torch.empty_like(lengths)
    rows, heads, pairs, turned, turning = keys, kv_heads, 0, q, None
    if rotary is not None:
        rows, heads, pairs, turned = max(keys, q.shape[1]), q.shape[2], rotary.cos.shape[1], q.new_empty(q.shape)
        starts = lengths if rotary.starts is None else rotary.starts.contiguous()
        tables = rotary.cos.contiguous(), rotary.sin.contiguous(), rotary.cos.shape[0]
        turning = _strided(q), turned, q.shape[1], starts, tables
    with torch.cuda.device(q.get_device()) if q.is_cuda and q.get_device() != current_device() else AS_IT_IS:
        append_kernel[batch * rows, heads](
            _strided(k), _strided(v), _strided(cache.k), _strided(cache.v), lengths, ends,
            None if pages is None else (pages, *pages.stride()), turning,
            rows, keys, cache.k.shape[0], cache.k.shape[1], cache.capacity,
            kv_heads, head_dim, value_dim, 1 << (max(head_dim, value_dim) - 1).bit_length(),
            pairs, rotary is not None and bool(rotary.interleaved), rotary is not None and rotary.advances,
            num_warps=1,
        )  # fmt: skip
    return turned, ends


def _strided(tensor: Tensor) -> tuple[Tensor | int, ...]:
    return tensor, *tensor.stride()[:3]


@triton.jit
def _row(strided: tl.tuple, batch: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    return strided[0] + batch * strided[1] + row * strided[2] + head * strided[3]


@triton.jit
def _turned(
    source: tl.tensor,
    feature: tl.tensor,
    x: tl.tensor,
    tables: tl.tuple,
    position: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """`x` holds the features at `source`. Past the tables they become NaN."""
    paired = feature < 2 * PAIRS
    if INTERLEAVED:
        pair, leads, partner = feature // 2, feature % 2 == 0, feature ^ 1
    else:
        pair, leads, partner = feature % PAIRS, feature < PAIRS, (feature + PAIRS) % (2 * PAIRS)
    known = paired & (position < tables[2])
    cos = tl.load(tables[0] + position * PAIRS + pair, known, float("nan")).to(tl.float32)
    sin = tl.load(tables[1] + position * PAIRS + pair, known, 0.0).to(tl.float32)
    other = tl.load(source + partner, paired, 0.0).to(tl.float32)
    return tl.where(paired, (x.to(tl.float32) * cos + other * tl.where(leads, -sin, sin)).to(x.dtype), x)


@triton.jit(do_not_specialize=["rows", "keys", "page_count", "page_size", "capacity"])
def append_kernel(
    k: tl.tuple,
    v: tl.tuple,
    k_cache: tl.tuple,
    v_cache: tl.tuple,
    lengths: tl.tensor,
    ends: tl.tensor,
    pages: tl.tuple,
    turning: tl.tuple,
    rows: tl.tensor,
    keys: tl.tensor,
    page_count: tl.tensor,
    page_size: tl.tensor,
    capacity: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ADVANCES: tl.constexpr,
) -> None:
    """A program takes one head of one new token."""
    token, head, feature = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)
    batch, row = token // rows, token % rows
    length = tl.load(lengths + batch)
    tl.store(ends + batch, length + keys, (row == 0) & (head == 0))

    if turning is not None:
        start = tl.maximum(tl.load(turning[3] + batch), 0).to(tl.int64)
        if row < turning[2]:
            q_row = _row(turning[0], batch, row, head)
            query = tl.load(q_row + feature, feature < HEAD_DIM)
            query = _turned(q_row, feature, query, turning[4], start + row if ADVANCES else start, PAIRS, INTERLEAVED)
            first = ((batch * turning[2] + row) * tl.num_programs(1) + head) * HEAD_DIM
            tl.store(turning[1] + first + feature, query, feature < HEAD_DIM)

    position = length + row
    placed = (row < keys) & (head < KV_HEADS) & (position >= 0) & (position < capacity)
    page = batch
    if pages is not None:
        page = tl.load(pages[0] + batch * pages[1] + position // page_size * pages[2], placed, -1).to(tl.int64)
    if placed & (page >= 0) & (page < page_count):
        k_row = _row(k, batch, row, head)
        key = tl.load(k_row + feature, feature < HEAD_DIM)
        if turning is not None:
            key = _turned(k_row, feature, key, turning[4], start + row, PAIRS, INTERLEAVED)
        tl.store(_row(k_cache, page, position % page_size, head) + feature, key, feature < HEAD_DIM)
        value = tl.load(_row(v, batch, row, head) + feature, feature < VALUE_DIM)
        tl.store(_row(v_cache, page, position % page_size, head) + feature, value, feature < VALUE_DIM)
