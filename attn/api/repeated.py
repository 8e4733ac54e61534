"""Attention under one mask, for a model whose layers all make the same call. Decoding is bound by their host time."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from attn.api.arguments import Bias, unchecked_call
from attn.api.attention import memory_efficient_attention
from attn.core.bound_tensor import VECTOR_BYTES
from attn.core.kinds import ON_AMD
from attn.core.lost_writes import raise_pending
from attn.core.torch_private import is_any_autocast_enabled, is_watched, is_zero_tensor
from attn.ops import passes
from attn.ops.library import needs_op
from attn.ops.preparing import Prepared

_NUMBERS = frozenset((float, int, type(None)))  # a tensor may change in place, and 1 + 0j equals 1


class RepeatedAttention:
    """Takes [B, H, M, K], and gives [B, M, H, K].

    A call that differs from the last only in the addresses of Q, K and V goes straight to its launch. So the mask must
    not change while this is in use.
    """

    def __init__(self, mask: Bias) -> None:
        self.mask = mask
        self._last: tuple[Hashable, Any, Prepared] | None = None

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        softcap: float | None,
        deterministic: bool | None = None,  # only a backward pass reads it, and the short way has none
    ) -> Tensor:
        plain = type(query) is type(key) is type(value) is Tensor and {type(scale), type(softcap)} <= _NUMBERS
        likeness = None
        if plain and not (torch.is_grad_enabled() or is_watched() or is_any_autocast_enabled()):
            shared = key.data_ptr() == value.data_ptr()
            likeness = passes.key_of((_layout(query), _layout(key), _layout(value), shared, scale, softcap), query)
            if (last := self._last) is not None and last[0] == likeness:
                return last[2].run((query, key, value, *last[1]), None).out

        operands = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if likeness is not None:
            call = unchecked_call(*operands, self.mask, 0, scale, None, None, softcap, None, False)
            if call.key is operands[1] and not needs_op(call):
                raise_pending()
                _, options, prepared = self._last = likeness, call[3:], passes.prepared_heads_first(call)
                return prepared.run((query, key, value, *options), None).out
        return memory_efficient_attention(*operands, self.mask, 0, scale, softcap=softcap, deterministic=deterministic)


def _layout(tensor: Tensor) -> Hashable:
    """All that a tensor's class follows from."""
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.data_ptr() % VECTOR_BYTES,
        tensor.is_neg() or is_zero_tensor(tensor),
        ON_AMD and tensor.untyped_storage().size(),
    )
