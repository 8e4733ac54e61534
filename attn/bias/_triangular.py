"""Causal masks and windows in which each batch element is one sequence."""

from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest

import torch
from torch import Tensor

from attn.bias import _checks as checks
from attn.bias._base import AttentionBias, Shape, check_derivable
from attn.bias._checks import MaskError
from attn.bias._moving import Device
from attn.bias._terms import overlay
from attn.core.mask import MaskSpec

_CAUSAL_FROM_TOP_LEFT = MaskSpec(right=0, bottom_right=False)
_CAUSAL_FROM_BOTTOM_RIGHT = MaskSpec(right=0)


class LowerTriangularMask(AttentionBias):
    """Causal, from the top left: query i sees key j when j <= i. It holds no tensor, so `device` is unused."""

    def __init__(self, device: Device | None = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        """This mask, with a float tensor added to the scores."""
        check_derivable(self)
        return LowerTriangularMaskWithTensorBias(bias)

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        return _CAUSAL_FROM_TOP_LEFT


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """`LowerTriangularMask`, with `bias` added to the scores.

    `materialize` returns their sum, so its shape broadcasts with that of `bias` and its dtype is promoted.
    """

    _added: tuple[Tensor, ...] = ()  # kept apart from `_bias`, since their sum may be far larger than any of them

    def __init__(self, bias: Tensor) -> None:
        if not isinstance(bias, Tensor) or not bias.is_floating_point():
            raise MaskError(f"bias must be a float tensor, got {getattr(bias, 'dtype', type(bias).__name__)}")
        checks.refuse_causal_bias(bias)
        self._bias = bias

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        both = LowerTriangularMaskWithTensorBias(self._bias)
        both._added = (*self._added, super().add_bias(bias)._bias)
        return both

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        spec = MaskSpec(right=0, bottom_right=False, bias=self._bias)
        for bias in self._added:
            spec = overlay(spec, MaskSpec(bias=bias))
        return spec

    # As in xformers, `materialize` is the sum of the mask and the tensor, so it broadcasts and promotes.
    def _dense_spec(self, shape: Shape, dtype: torch.dtype, device: torch.device | str) -> tuple[MaskSpec, Shape]:
        for bias in (self._bias, *self._added):
            sizes = zip_longest(reversed(shape), reversed(bias.shape), fillvalue=1)
            shape = tuple(own if asked == 1 else asked for asked, own in sizes)[::-1]
        return super()._dense_spec(shape, dtype, device)

    def _dense_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return reduce(torch.promote_types, [bias.dtype for bias in (self._bias, *self._added)], dtype)


class LowerTriangularFromBottomRightMask(AttentionBias):
    """Causal, from the bottom right: the last query sees every key, as when decoding with a cache."""

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        """A sliding window: each query sees `window_size` keys, the last of which is its own."""
        check_derivable(self)
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        return _CAUSAL_FROM_BOTTOM_RIGHT


@dataclass(eq=False)
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    """Causal from the bottom right, seeing `_window_size` keys that end on the diagonal."""

    _window_size: int

    def __post_init__(self) -> None:
        checks.causal_reach(self._window_size)

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        return MaskSpec(checks.causal_reach(self._window_size), 0)


@dataclass(eq=False)
class LocalAttentionFromBottomRightMask(AttentionBias):
    """Sees the bottom-right diagonal, `window_left` keys before it and `window_right` after it."""

    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        checks.window(self.window_left, self.window_right)

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        return MaskSpec(*checks.window(self.window_left, self.window_right))
