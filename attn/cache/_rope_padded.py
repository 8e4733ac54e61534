"""xformers' `rope_padded`, on the fused write."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attn.bias import BlockDiagonalPaddedKeysMask
from attn.bias._lower import lower
from attn.cache import _checks as checks
from attn.cache._job import Destinations
from attn.cache._rope import Rope, geometric_frequencies
from attn.cache._write import Cache, write
from attn.core.checks import check_dense, checked_number
from attn.core.lost_writes import MESSAGES, Cause
from attn.core.quantized import QuantizedKV
from attn.core.torch_private import is_watched


class _Stretch(NamedTuple):
    """Llama 3's scaling: waves that are long beside the old context slow down by `factor`."""

    old_context: float
    factor: float
    low: float
    high: float


class _Spectrum(NamedTuple):
    features: int
    theta: float
    linear_scale: float
    stretch: _Stretch | None
    dtype: torch.dtype

    def frequencies(self, device: torch.device | str) -> Tensor:
        frequencies = geometric_frequencies(self.features, self.theta, device)
        if self.stretch is not None:
            old_context, factor, low, high = self.stretch
            kept = ((old_context * frequencies / math.tau - low) / (high - low)).clamp(0, 1)
            frequencies = frequencies * (kept + (1 - kept) / factor)
        return (frequencies / self.linear_scale).to(self.dtype)


# Never emptied, since a CUDA graph may hold the address of any of these. Once it is full, others are made at each call.
CAPACITY = 256
_frequencies: dict[tuple[_Spectrum, torch.device], Tensor] = {}


def rope_padded(
    xq: Tensor,
    xk: Tensor,
    xv: Tensor,
    cache_k: Cache,
    cache_v: Cache,
    attn_bias: BlockDiagonalPaddedKeysMask,
    *,
    theta: float = 10000.0,
    linear_scale: float = 1.0,
    use_dynamic_scaling: bool = False,
    dynamic_old_context_len: float = 8192.0,
    dynamic_scale_factor: float = 16.0,
    dynamic_low_freq_factor: float = 1.0,
    dynamic_high_freq_factor: float = 32.0,
    out_q: Tensor | None = None,
    first_seqpos: Tensor | None = None,
    seqpos: Tensor | None = None,
    adjacents: bool = True,
    internal_dtype: str = "",
) -> Tensor:
    """Applies RoPE to new queries and keys, and appends the keys and values to a padded cache.

    Args:
        xq, xk, xv: The new tokens of all sequences, [1, M, (G,) H, D].
        cache_k, cache_v: [1, sequences * padding, (G,) H, D].
        attn_bias: The mask for the attention that follows, so its key lengths include the new tokens. A sequence
            with one token and a length of 0 is padding.
        linear_scale: Divides the positions.
        use_dynamic_scaling: Stretches the long waves as Llama 3 does, by the four `dynamic_` arguments.
        out_q: Where the rotated queries go. It may be `xq`.
        first_seqpos: [sequences]: the position of each sequence's first key, if not 0.
        seqpos: [M]: each new token's position, in place of `first_seqpos`.
        adjacents: Pair m is features (2m, 2m + 1) rather than (m, m + D / 2).
        internal_dtype: "f64" computes in float64; "" and "f32" in float32, unless the tokens are float64.

    Returns:
        The rotated queries.
    """
    if not isinstance(attn_bias, BlockDiagonalPaddedKeysMask):
        raise ValueError(f"attn_bias must be a BlockDiagonalPaddedKeysMask, not {type(attn_bias).__name__}")
    cache_rows = cache_k.codes if isinstance(cache_k, QuantizedKV) else cache_k
    for name, tensor in (("xq", xq), ("xk", xk), ("cache_k", cache_rows)):
        check_dense(name, tensor)
        if tensor.ndim not in (4, 5) or tensor.shape[0] != 1:
            raise ValueError(f"{name} must be [1, M, (G,) H, D], not {list(tensor.shape)}")
    if internal_dtype not in ("", "f32", "f64"):
        raise ValueError(f"internal_dtype must be '', 'f32' or 'f64', not {internal_dtype!r}")
    if first_seqpos is not None and seqpos is not None:
        raise ValueError("give first_seqpos or seqpos, not both")

    mask = lower(attn_bias, 1, xq.shape[1], cache_rows.shape[1], xk.device)
    if mask.q_starts is None or mask.k_starts is None or mask.k_lengths is None:
        raise ValueError(f"attn_bias must keep its parent's lengths, but {type(attn_bias).__name__} has its own rule")
    sequences = mask.k_lengths.shape[0]
    if sequences == 0 and xq.shape[1] > 0:
        raise ValueError(f"attn_bias has no sequence for the {xq.shape[1]} tokens of xq")
    _check_lengths(attn_bias)
    if first_seqpos is not None:
        checks.index_tensor("first_seqpos", first_seqpos, (sequences,), xk.device)
    if seqpos is not None:
        checks.index_tensor("seqpos", seqpos, (xq.shape[1],), xk.device)

    stretch = None
    if use_dynamic_scaling:
        stretch = _Stretch(
            checks.positive("dynamic_old_context_len", dynamic_old_context_len),
            checks.positive("dynamic_scale_factor", dynamic_scale_factor),
            checked_number("dynamic_low_freq_factor", dynamic_low_freq_factor),
            checked_number("dynamic_high_freq_factor", dynamic_high_freq_factor),
        )
        if stretch.high <= stretch.low:
            raise ValueError(f"dynamic_high_freq_factor must exceed the low one, {stretch.low}, not be {stretch.high}")
    dtype = torch.float64 if internal_dtype == "f64" or xq.dtype is torch.float64 else torch.float32
    theta, linear_scale = checks.positive("theta", theta), checks.positive("linear_scale", linear_scale)
    frequencies = _frequencies_on(xk.device, _Spectrum(xq.shape[-1], theta, linear_scale, stretch, dtype))

    places = Destinations(None, seqpos, mask.q_starts, mask.k_starts, mask.k_lengths, first_seqpos)
    turned = write(xq, xk, xv, cache_k, cache_v, places, Rope(frequencies, interleaved=bool(adjacents)), out_q)
    assert turned is not None
    return turned


def _check_lengths(mask: BlockDiagonalPaddedKeysMask) -> None:
    """If the host has them. Otherwise the write finds out."""
    queries, keys = mask.q_seqinfo, mask.k_seqinfo
    if torch.compiler.is_compiling() or keys.min_seqlen >= queries.max_seqlen:
        return
    if queries._is_current() and keys._is_current():
        for sequence, (first, end) in enumerate(queries.intervals()):
            new, length = end - first, keys.seqlen_py[sequence]
            if new > max(length, 1):
                raise ValueError(
                    f"{MESSAGES[Cause.LENGTH]}, but sequence {sequence} has {new} new tokens and length {length}"
                )


def _frequencies_on(device: torch.device, spectrum: _Spectrum) -> Tensor:
    """Keeps them for later calls, unless they are made inside a trace or a graph, where they have no values yet."""
    if is_watched():
        return spectrum.frequencies(device)
    known = _frequencies.get((spectrum, device))
    if known is not None:
        return known
    full = len(_frequencies) >= CAPACITY
    if device.type == "cuda" and (full or torch.cuda.is_current_stream_capturing()):
        return spectrum.frequencies(device)
    frequencies = spectrum.frequencies("cpu").to(device)
    return frequencies if full else _frequencies.setdefault((spectrum, device), frequencies)
