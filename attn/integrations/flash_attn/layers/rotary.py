"""`flash_attn.layers.rotary`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attn.integrations.flash_attn._checks import split_heads, unpacked
from attn.integrations.flash_attn._rotary import rotate, turn


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair (a, b) as (-b, a)."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-b, a), axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns `x`, [B, M, H, K], by tables that are already [M, pairs] or [B, M, pairs]."""
    return turn(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns `x`, [B, M, H, K] or with `cu_seqlens` [T, H, K], by the rows of tables [positions, pairs]."""
    turned = rotate(x, cos, sin, seqlen_offsets, cu_seqlens, interleaved)
    return _overwritten(x, turned) if inplace else turned


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns Q and K in place in [B, M, 3, H, K], or with `num_heads_q` in [B, M, H + 2 * Hk, K]."""
    q, k, v = split_heads(qkv, num_heads_q)
    q = rotate(q, cos, sin, seqlen_offsets, None, interleaved)
    k = rotate(k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, seqlen_offsets, None, interleaved)
    return _overwritten(qkv, _joined((q, k, v), qkv))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns K in place in [B, M, 2, H, K]."""
    k, v = unpacked("kv", kv, 4, 2)
    return _overwritten(kv, _joined((rotate(k, cos, sin, seqlen_offsets, None, interleaved), v), kv))


def _joined(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.cat(tuple(parts), 2).view(like.shape)


def _overwritten(x: Tensor, turned: Tensor) -> Tensor:
    try:
        return x.copy_(turned)
    except RuntimeError:
        if not x.requires_grad:
            raise
    # Autograd lets nobody write to a leaf or to a part of a `split`. FlashAttention does, and its result has the graph.
    x.data.copy_(turned.detach())
    return turned


class RotaryEmbedding(torch.nn.Module):
    """Turns pair m of the first `dim` features by `position * base ** (-2m / dim)`. `scale_base` adds xPos' decay."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = (torch.arange(0, dim, 2, device=device, dtype=torch.float32) / dim + 0.4) / 1.4
        self.register_buffer("scale", None if scale_base is None else decay, persistent=False)
        # Subclasses read and fill these.
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return self.base ** (torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / -self.dim)

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        cached = self._cos_cached
        fits = (
            cached is not None and seqlen <= self._seq_len_cached and (cached.device, cached.dtype) == (device, dtype)
        )
        if fits and cached is not None and not (self.training and cached.is_inference()):
            return
        # A model cast to 16 bits has rounded its buffer too coarsely for long sequences.
        frequencies = self.inv_freq if self.inv_freq.dtype is torch.float32 else self._compute_inv_freq(device)
        frequencies = frequencies.to(device)
        positions = torch.arange(seqlen, device=frequencies.device, dtype=torch.float32)[:, None]
        angles = positions * frequencies
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / decay).to(dtype), (sin / decay).to(dtype)
            cos, sin = cos * decay, sin * decay
        self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turns in place, and returns `qkv`. With `kv`, the first argument is Q alone, and it returns both."""
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif not isinstance(seqlen_offset, Tensor):
            self._update_cos_sin_cache(qkv.shape[1] + seqlen_offset, qkv.device, qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        if cos is None or sin is None:
            raise ValueError("a tensor seqlen_offset needs max_seqlen, which says how long the tables must be")
        cos_k = cos if self._cos_k_cached is None else self._cos_k_cached
        sin_k = sin if self._sin_k_cached is None else self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        kv = apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)
        return apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset), kv
