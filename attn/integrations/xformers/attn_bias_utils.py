"""What test suites import from xformers: random biases, attention written out, and a cache cut into pages."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn import bias as masks

Bias = Tensor | masks.AttentionBias | None


def create_attn_bias(
    bias_type: Any,
    batch_size: int,
    num_heads: int,
    num_heads_groups: int,
    q_len: int,
    kv_len: int,
    device: torch.device | str,
    dtype: torch.dtype,
    requires_grad: bool,
    fmt: str,
    op: Any = None,
    page_size: int | None = None,
) -> Bias:
    """A random bias of this type. If `q_len <= kv_len`, every query sees a key.

    A mask that packs its sequences covers `batch_size * q_len` queries and `batch_size * kv_len` keys, or if it is
    paged, whole pages for each of `batch_size` sequences. Every op takes every bias, so `op` changes nothing.
    """
    if bias_type in (None, type(None)):
        return None
    if bias_type in (Tensor, masks.LowerTriangularMaskWithTensorBias):
        batch, heads = batch_size, num_heads
        leading = {"BMK": [batch * heads], "BMHK": [batch, heads], "BMGHK": [batch, num_heads_groups, heads]}[fmt]
        tensor = torch.randn(*leading, q_len, kv_len, device=device, dtype=dtype).mul_(3)
        if bias_type is not Tensor:
            return bias_type(tensor.requires_grad_(requires_grad))
        tensor.flatten(0, -3)[:1, :-1, :-1] = -math.inf  # rows whose first tiles are hidden
        return tensor.requires_grad_(requires_grad)

    rng = random.Random(f"{batch_size} {q_len} {kv_len} {dtype} {fmt}")
    window = rng.choice([1, 5, 100, 333])
    if issubclass(bias_type, masks.BlockDiagonalMask):
        return _packed(bias_type, rng, batch_size * q_len, batch_size * kv_len, window).to(device)
    if issubclass(bias_type, masks.VARLEN_BIASES):
        return _cached(bias_type, rng, batch_size, q_len, kv_len, window, page_size).to(device)
    return bias_type(**_window_arguments(bias_type, rng, window))


def _window_arguments(kind: type, rng: random.Random, window: int) -> dict[str, int]:
    fields = getattr(kind, "__dataclass_fields__", {})
    sizes = {"_window_size": window, "window_left": window - 1, "window_right": rng.randint(0, window)}
    return {name: size for name, size in sizes.items() if name in fields}


def _partition(rng: random.Random, total: int, parts: int, least: int) -> list[int]:
    spare = total - parts * least
    cuts = [0, *sorted(rng.randint(0, spare) for _ in range(parts - 1)), spare]
    return [least + end - start for start, end in itertools.pairwise(cuts)]


def _packed(kind: Any, rng: random.Random, queries: int, keys: int, window: int) -> masks.AttentionBias:
    sequences = min(rng.randint(2, 6), queries, keys)
    shorter = _partition(rng, min(queries, keys), sequences, 1)
    longer = [a + b for a, b in zip(shorter, _partition(rng, abs(queries - keys), sequences, 0), strict=True)]
    plain = masks.BlockDiagonalMask.from_seqlens(*((shorter, longer) if queries <= keys else (longer, shorter)))
    return kind(plain.q_seqinfo, plain.k_seqinfo, **_window_arguments(kind, rng, window))


def _cached(
    kind: Any, rng: random.Random, batch: int, q_len: int, kv_len: int, window: int, page_size: int | None
) -> masks.AttentionBias:
    queries = [q_len] * batch
    for first in range(0, batch - 1, 2):
        moved = rng.randint(0, max(0, min(q_len - 1, kv_len - q_len)))
        queries[first : first + 2] = q_len - moved, q_len + moved
    keys = [rng.randint(min(count, kv_len), kv_len) for count in queries]
    if issubclass(kind, masks.BlockDiagonalPaddedKeysMask):
        plain = masks.BlockDiagonalPaddedKeysMask.from_seqlens(queries, kv_len, keys)
        return kind(plain.q_seqinfo, plain.k_seqinfo, **_window_arguments(kind, rng, window))
    if issubclass(kind, masks.BlockDiagonalGappyKeysMask):
        starts = [rng.randint(0, batch * kv_len - count) for count in keys]
        return kind.from_seqlens(queries, [*starts, batch * kv_len], keys)

    if page_size is None:
        raise ValueError(f"{kind.__name__} needs page_size")
    pages = batch * math.ceil(kv_len / page_size)
    tables = torch.tensor(rng.sample(range(pages), pages), dtype=torch.int32).view(batch, -1)
    if issubclass(kind, masks.PagedBlockDiagonalPaddedKeysMask):
        return kind.from_seqlens(queries, keys, tables, page_size)
    starts = [rng.randint(0, tables.shape[1] * page_size - count) for count in keys]
    return kind.from_seqlens(queries, starts, keys, tables, page_size)


def ref_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_bias: Bias = None,
    drop_mask: Tensor | None = None,
    p: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Attention in float32 and quadratic memory, in any layout. `drop_mask` is 1 where dropout keeps a weight."""
    q, k, v = (tensor.float().movedim(1, -2) for tensor in (q, k, v))
    scores = q * (q.shape[-1] ** -0.5 if scale is None else scale) @ k.mT
    if isinstance(attn_bias, masks.AttentionBias):
        attn_bias = attn_bias.materialize(scores.shape, device=q.device)
    if attn_bias is not None:
        scores = scores + (attn_bias.flatten(0, 1) if attn_bias.ndim > scores.ndim else attn_bias).float()
    weights = scores.softmax(-1)
    if drop_mask is not None:
        weights = weights * drop_mask / (1 - p)
    return (weights @ v).movedim(-2, 1)


def ref_attention_bmhk(q: Tensor, k: Tensor, v: Tensor, attn_bias: Bias, scale: float | None = None) -> Tensor:
    """`ref_attention` on [B, M, H, K], where a tensor bias may also be [B * H, Mq, Mk]."""
    if isinstance(attn_bias, Tensor) and attn_bias.ndim == 3:  # [B * H, Mq, Mk]
        attn_bias = attn_bias.unflatten(0, (-1, q.shape[2]) if len(attn_bias) > 1 else (1, 1))
    return ref_attention(q, k, v, attn_bias, scale=scale)


def pack_kv_cache(
    cache_k: Tensor, cache_v: Tensor, kv_seqlens: Sequence[int], BLOCK_N: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Cuts caches [B, M, H, K] into pages of `BLOCK_N` rows, and keeps those in use.

    Returns:
        The block tables, and K and V as [1, pages * BLOCK_N, H, K].
    """
    *firsts, pages = itertools.accumulate((math.ceil(length / BLOCK_N) for length in kv_seqlens), initial=0)
    tables = torch.tensor(firsts)[:, None] + torch.arange(math.ceil(cache_k.shape[1] / BLOCK_N))

    def packed(cache: Tensor) -> Tensor:
        rows = cache.new_zeros(1, pages * BLOCK_N, *cache.shape[2:])
        for sequence, first, length in zip(cache, firsts, kv_seqlens, strict=True):
            rows[0, first * BLOCK_N :][:length] = sequence[:length]
        return rows

    return tables.to(cache_k.device, torch.int32), packed(cache_k), packed(cache_v)
