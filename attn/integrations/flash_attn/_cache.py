"""What `flash_attn_with_kvcache` does before attention: find each sequence, turn new tokens and store them."""

import functools
from typing import Any

import torch
from torch import Tensor

import attn
from attn.bias._checks import is_violated
from attn.core.torch_private import hides_values
from attn.integrations.flash_attn._cache_records import Cache, Rotary
from attn.integrations.flash_attn._checks import can_read, check_rank, check_table, describe, refuse_where_known
from attn.integrations.flash_attn._masks import locate_rows
from attn.integrations.flash_attn._rotary import check_tables, turn_at


def cache_of(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    pages: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
) -> Cache:
    check_rank("q", q, 4 if cu_seqlens_q is None else 3)
    check_rank("k_cache", k_cache, 4)
    check_rank("v_cache", v_cache, 4)
    device, sequences = q.device, q.shape[0]
    if cu_seqlens_q is not None:
        check_table("cu_seqlens_q", cu_seqlens_q, device)
        sequences = cu_seqlens_q.shape[0] - 1
    if pages is not None and not _is_page_table(pages, device, sequences if cache_batch_idx is None else 0):
        wanted = f"torch.int32 [{sequences}, pages] on {device}, with contiguous rows"
        raise ValueError(f"the page table must be {wanted}, not {describe(pages)}")
    if cache_leftpad is not None:
        check_table("cache_leftpad", cache_leftpad, device, sequences)
        if not cache_leftpad.is_contiguous():  # the mask would say so only after the cache was written
            raise ValueError(f"cache_leftpad must be contiguous, but its stride is {cache_leftpad.stride(0)}")

    # A row of the cache is one large page, so picking rows copies nothing.
    if cache_batch_idx is not None:
        check_table("cache_batch_idx", cache_batch_idx, device, sequences)
        pages = cache_batch_idx[:, None] if pages is None else pages.index_select(0, cache_batch_idx)
    elif pages is None and k_cache.shape[0] < sequences:
        raise ValueError(f"k_cache has {k_cache.shape[0]} rows, but there are {sequences} sequences")
    elif pages is None and cu_seqlens_q is not None:
        pages = torch.arange(sequences, dtype=torch.int32, device=device)[:, None]
    elif pages is None and k_cache.shape[0] > sequences:
        k_cache, v_cache = k_cache[:sequences], v_cache[:sequences]

    if isinstance(cache_seqlens, int):
        if is_violated(cache_seqlens < 0):
            raise ValueError(f"cache_seqlens must be at least 0, not {cache_seqlens}")
        cache_seqlens = torch.full((sequences,), cache_seqlens, dtype=torch.int32, device=device)
    elif cache_seqlens is not None:
        check_table("cache_seqlens", cache_seqlens, device, sequences)
        cache_seqlens = cache_seqlens.contiguous()
    return Cache(k_cache, v_cache, pages, cache_seqlens, sequences)


def _is_page_table(pages: Any, device: torch.device, rows: int) -> bool:
    fits = isinstance(pages, Tensor) and pages.dtype is torch.int32 and pages.device == device and pages.ndim == 2
    return fits and pages.shape[0] >= rows and (pages.stride(1) == 1 or pages.shape[1] < 2)


def append(
    q: Tensor,
    k: Any,
    v: Any,
    cache: Cache,
    rotary: Rotary | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the query, turned if there is `rotary`, and the new lengths. A token with no place is not stored."""
    lengths = _checked(q, k, v, cache, rotary, cu_seqlens_k)
    if cu_seqlens_q is None and cu_seqlens_k is None and _takes_kernel(q, k, v, cache):
        from attn.integrations.flash_attn import _append_kernel

        return _append_kernel.append(q, k, v, cache, lengths, rotary)

    ends = lengths + (k.shape[1] if cu_seqlens_k is None else cu_seqlens_k.diff())
    sequence, index = locate_rows(k, cu_seqlens_k)
    if cu_seqlens_k is not None:  # or the lengths would count keys that were never written
        faulty = (cu_seqlens_k[:-1] < 0) | (cu_seqlens_k.diff() < 0) | (cu_seqlens_k[1:] > k.shape[0])
        unusable = refuse_where_known(faulty, f"cu_seqlens_k_new does not ascend within k's {k.shape[0]} rows").any()
        ends, index = ends.masked_fill(unusable, -1), index.masked_fill(unusable, -1)
    if can_read(ends) and (ends > cache.capacity).any():
        raise ValueError(f"cache_seqlens and k make {int(ends.max())} keys, but a sequence holds {cache.capacity}")
    slots = _slots(cache, sequence, torch.where(index < 0, -1, lengths[sequence] + index))
    if rotary is not None:
        cos, sin, interleaved, advances, starts = rotary
        starts = (lengths if starts is None else starts).clamp(min=0)  # padding has length -1
        k = turn_at(k, cos, sin, (starts[sequence] + index) * (index >= 0), interleaved)
        sequence, index = locate_rows(q, cu_seqlens_q)
        steps = index if advances else torch.zeros_like(index)
        q = turn_at(q, cos, sin, (starts[sequence] + steps) * (index >= 0), interleaved)
    if k.dtype is torch.float8_e4m3fn:  # written as bytes, by way of a dtype that holds every code
        k, v = k.bfloat16(), v.bfloat16()
    # Apart, since transformers' V cache is its K cache a page further on, and a joint write refuses shared bytes.
    for tokens, rows in ((k, cache.k), (v, cache.v)):
        attn.cache.write_kv(tokens, None, readable(rows), None, slots.flatten())
    return q, ends


def readable(kv: Tensor) -> Tensor | attn.QuantizedKV:
    if kv.dtype is not torch.float8_e4m3fn:
        return kv
    return attn.QuantizedKV(kv, "fp8_e4m3", torch.ones((), dtype=torch.float32, device=kv.device))


def _slots(cache: Cache, sequence: Tensor, positions: Tensor) -> Tensor:
    page_size, inside = cache.k.shape[1], positions.clamp(0, cache.capacity - 1)
    page = sequence if cache.pages is None else cache.pages[sequence, inside // page_size].long()
    return torch.where((inside == positions) & (page >= 0), page * page_size + inside % page_size, -1)


def _checked(q: Tensor, k: Any, v: Any, cache: Cache, rotary: Rotary | None, cu_seqlens_k: Tensor | None) -> Tensor:
    """Returns the cache's lengths."""
    if k is None or v is None:
        raise ValueError("k and v go together, and rotary_cos and rotary_sin need them")
    if cache.lengths is None:
        raise ValueError("k and v need cache_seqlens, which says where they go")
    device, dtype, sequences = q.device, q.dtype, cache.sequences
    check_rank("k", k, 4 if cu_seqlens_k is None else 3)
    if cu_seqlens_k is not None:
        check_table("cu_seqlens_k_new", cu_seqlens_k, device, sequences + 1)
    tokens = (sequences, k.shape[1]) if cu_seqlens_k is None else (k.shape[0],)
    pages, page_size, heads, _ = cache.k.shape
    head_dim, value_dim = q.shape[-1], cache.v.shape[-1]
    for name, tensor, shape in (
        ("k_cache", cache.k, (pages, page_size, heads, head_dim)),
        ("v_cache", cache.v, (pages, page_size, heads, value_dim)),
        ("k", k, (*tokens, heads, head_dim)),
        ("v", v, (*tokens, heads, value_dim)),
    ):
        if not isinstance(tensor, Tensor) or tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
            raise ValueError(f"{name} must be {dtype} {list(shape)} on {device}, not {describe(tensor)}")
    if heads == 0 or q.shape[-2] % heads:
        raise ValueError(f"the {heads} heads of k_cache must divide the {q.shape[-2]} of q")
    if rotary is not None:
        check_tables(q, rotary.cos, rotary.sin, cache.capacity)
        if rotary.starts is not None:
            check_table("rotary_seqlens", rotary.starts, device, sequences)
    return cache.lengths


def _takes_kernel(q: Tensor, k: Tensor, v: Tensor, cache: Cache) -> bool:
    """A compiler fuses the steps by itself, and other tracers would not see the kernel."""
    if hides_values() or type(q) is not Tensor or not has_triton(q.device):
        return False
    plain = q.dtype in (torch.bfloat16, torch.float16, torch.float32) and k.numel() > 0
    return plain and q.stride(3) == k.stride(3) == v.stride(3) == cache.k.stride(3) == cache.v.stride(3) == 1


@functools.cache
def has_triton(device: torch.device) -> bool:
    probe = torch.empty(1, 1, 64, dtype=torch.float16, device=device)
    return device.type == "cuda" and attn.explain(probe, probe, probe, op="triton_tiled").forward is not None
