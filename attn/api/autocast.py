"""What autocast does to a call: as for SDPA, except where a cast would copy far more than the call reads."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from attn.core.mask import MaskSpec
from attn.core.quantized import QuantizedKV
from attn.core.torch_private import are_transforms_active, is_in_forward_mode

_KV = TypeVar("_KV", bound=Tensor | QuantizedKV)
_CACHE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def autocast_dtype(query: Tensor) -> torch.dtype | None:
    device_type = "cuda" if query.is_cuda else "cpu" if query.is_cpu else query.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def cast_operands(
    query: Tensor, key: _KV, value: _KV, mask: MaskSpec, dtype: torch.dtype, copies_keys: bool
) -> tuple[Tensor, _KV | Tensor, _KV | Tensor, MaskSpec]:
    """A call with 8-bit products `copies_keys` anyway."""
    common = dtype if copies_keys else _operand_dtype(query, key, value, mask, dtype)
    # Casting an expanded bias would fill it out to the size of the scores.
    if mask.bias is not None and 0 not in mask.bias.stride():
        mask = mask._replace(bias=cast(mask.bias, dtype))
    return cast(query, common), cast_kv(key, common), cast_kv(value, common), mask


def _operand_dtype(
    query: Tensor, key: Tensor | QuantizedKV, value: Tensor | QuantizedKV, mask: MaskSpec, dtype: torch.dtype
) -> torch.dtype:
    """Autocast's `dtype`, unless K and V are a cache: then the query comes to theirs, and they are read in place."""
    plain = [each for each in (key, value) if isinstance(each, Tensor)]
    if not plain or plain[0].dtype is dtype or plain[0].dtype not in _CACHE_DTYPES:
        return dtype
    if any(each.requires_grad or each.dtype is not plain[0].dtype for each in plain):
        return dtype
    # Packed keys have ends too, but no unused rows. A padded batch with as many queries as keys is no cache either.
    padded = mask.k_lengths is not None or (mask.k_ends is not None and (mask.keys_overlap or not mask.packed))
    return plain[0].dtype if mask.paged or (padded and query.shape[1] < plain[0].shape[1]) else dtype


def is_eligible(tensor: Tensor) -> bool:
    """Autocast's own rule: float64 and non-floats stay as they are."""
    return tensor.is_floating_point() and tensor.dtype is not torch.float64


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if is_eligible(tensor) else tensor


def cast_kv(kv: _KV, dtype: torch.dtype) -> _KV | Tensor:
    """Leaves expanded dimensions expanded, which `Tensor.to` would fill out."""
    if not isinstance(kv, Tensor) or kv.dtype is dtype or not is_eligible(kv):
        return kv
    # A DTensor's strides are not its shard's, and a transform hides whether a tensor needs its gradient.
    if not _expanded_dims(kv) or hasattr(kv, "to_local") or are_transforms_active() or is_in_forward_mode():
        return kv.to(dtype)
    if kv.requires_grad and torch.is_grad_enabled():
        return _ExpandedCast.apply(kv, dtype)
    return _cast_once(kv, dtype)


def _expanded_dims(tensor: Tensor) -> list[int]:
    return [dim for dim in range(tensor.ndim - 1) if tensor.stride(dim) == 0 and tensor.shape[dim] > 1]


def _cast_once(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    distinct = tensor
    for dim in _expanded_dims(tensor):
        distinct = distinct.narrow(dim, 0, 1)
    return distinct.to(dtype).expand(tensor.shape)


class _ExpandedCast(torch.autograd.Function):
    """Each head keeps its own gradient. Autograd would sum them in 16 bits, and give it all to the first."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = tensor.dtype
        return _cast_once(tensor, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(ctx.dtype), None
