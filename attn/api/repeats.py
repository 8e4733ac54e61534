"""A short way through for eager calls with no dropout, which reuse the plan of an earlier one.

Checking and planning a small call take longer than its kernel, and a model makes the same call in every layer.
A signature holds all that they read, and no tensor: whatever passed once passes again, with the same plan.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from attn import ops
from attn.api.arguments import KV, parts_of
from attn.api.autocast import autocast_dtype
from attn.bias._base import ALiBi, AttentionBias, _CombinedBias, is_user_defined
from attn.bias._lower import lower
from attn.core.mask import MaskSpec
from attn.core.memo import Memo
from attn.core.quantized import QuantizedKV
from attn.ops.call import MASK_TENSOR_POSITIONS
from attn.ops.plan import Plan, plan_call

Signature = tuple[Any, ...]

_plans: Memo[Plan] = Memo(512)
_mask_tensors = operator.itemgetter(*MASK_TENSOR_POSITIONS)
_mask_options = operator.itemgetter(*(i for i in range(len(MaskSpec._fields)) if i not in MASK_TENSOR_POSITIONS))
_UNMASKED = MaskSpec()
_UNRECOGNISED = None, _UNMASKED, None


def recognise(
    query: Tensor,
    key: KV,
    value: KV,
    attn_bias: Any,
    sinks: Tensor | None,
    out: Tensor | None,
    options: tuple[Any, ...],
) -> tuple[Signature | None, MaskSpec, Plan | None]:
    """The call's signature and lowered mask, and its plan if it has one. No signature if it cannot go this way."""
    if ops.is_watched():
        return _UNRECOGNISED
    try:
        grad_mode = torch.is_grad_enabled()
        if type(query) is not Tensor or (attn_bias is not None and _runs_user_code(attn_bias)):
            return _UNRECOGNISED
        if grad_mode and query.requires_grad and _has_no_training_plan(attn_bias, sinks, p=options[0]):
            return _UNRECOGNISED
        mask, mask_signature = _UNMASKED, None
        if attn_bias is not None:
            shape = query.shape
            mask = lower(attn_bias, shape[0], shape[1], key.shape[1], query.device, query)
            mask_signature = _mask_options(mask), *[t if t is None else _describe(t) for t in _mask_tensors(mask)]
        signature = (
            _describe(query),
            _describe_quantized(key) if isinstance(key, QuantizedKV) else _describe(key),
            _describe_quantized(value) if isinstance(value, QuantizedKV) else _describe(value),
            None if sinks is None else _describe(sinks),
            None if out is None else _describe(out),
            mask_signature,
            options,
            grad_mode,
            autocast_dtype(query),
            torch.are_deterministic_algorithms_enabled(),
        )
        return signature, mask, _plans.get(signature)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return _UNRECOGNISED  # The arguments are unchecked so far. The long way says what is wrong.


def learn(
    signature: Signature, given: tuple[Tensor, KV, KV, MaskSpec], call: ops.Call, out: Tensor | None, returns_lse: bool
) -> Plan | None:
    """Plans a call that has passed its checks, unless autocast had to change one of the `given` tensors."""
    query, key, value, mask = given
    if call.query is not query or call.key is not parts_of(key)[0] or call.value is not parts_of(value)[0]:
        return None
    if mask.bias is not None and call.mask.bias is not None and call.mask.bias.dtype is not mask.bias.dtype:
        return None
    plan = plan_call(call, out, returns_lse)
    return None if plan is None else _plans.remember(signature, plan)


def _has_no_training_plan(attn_bias: Any, sinks: Tensor | None, p: float) -> bool:
    """Known before lowering, which may compute a dense bias, and which the long way would do again."""
    return sinks is not None or p > 0 or isinstance(attn_bias, (Tensor, ALiBi, _CombinedBias))


def _runs_user_code(attn_bias: Any) -> bool:
    """A user's `materialize` may draw random numbers, so it must run once a call, with or without a plan."""
    if isinstance(attn_bias, _CombinedBias) and any(map(_runs_user_code, attn_bias.terms)):
        return True
    return isinstance(attn_bias, AttentionBias) and is_user_defined(attn_bias)


def _describe(tensor: Tensor) -> Signature:
    return (
        type(tensor),
        tensor.shape,
        tensor.stride(),
        tensor.data_ptr() & 15,
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        tensor.is_neg() or tensor._is_zerotensor(),  # neither gets a plan
    )


def _describe_quantized(quantized: QuantizedKV) -> Signature:
    return tuple(None if part is None else _describe(part) for part in parts_of(quantized))
