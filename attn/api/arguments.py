"""From a public function's arguments to a `Call`: autocast, checks, the lowered mask and the choice of `op`."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from attn import dispatch
from attn.api import autocast
from attn.bias import AttentionBias
from attn.bias._base import NO_MASK
from attn.bias._lower import lower
from attn.bias._steps import check_same_window
from attn.core import checks
from attn.core.mask import MaskSpec
from attn.core.quantized import QuantizedKV
from attn.core.torch_private import are_transforms_active, is_any_autocast_enabled, is_transform_wrapper
from attn.ops import Call
from attn.ops.checks import check_call, check_mask, check_operands


class AnyBackend:
    """As `op`, a subclass means "choose for me". xformers' op classes name kernels that we don't have."""

    NUM_GROUPS = 1  # of each row, when K and V are INT4 codes in xformers' int32 words


KV: TypeAlias = Tensor | QuantizedKV
Bias: TypeAlias = Tensor | AttentionBias | None
OneOp: TypeAlias = str | type[AnyBackend] | None
Op: TypeAlias = OneOp | tuple[OneOp, OneOp]

# Softcaps beyond these act like them, but would take `scale / softcap` out of float32's range.
_LEAST_CAP, _MOST_CAP = 1e-20, 1e30


def make_call(*arguments: Any, out: Tensor | None = None, **options: Any) -> Call:
    """`unchecked_call`, and then the checks."""
    call = unchecked_call(*arguments, out=out, **options)  # type: ignore[misc]
    check_call(call, out)
    return call


def unchecked_call(
    query: Tensor,
    key: KV,
    value: KV,
    attn_bias: Bias,
    p: float,
    scale: float | None,
    op: Op,
    output_dtype: torch.dtype | None,
    softcap: float | None,
    sinks: Tensor | None,
    needs_lse: bool,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    precision: str | None = None,
    deterministic: bool | None = None,
    scored: bool = False,
) -> Call:
    """Checks the options and the mask, and leaves the tensors to `check_call`, which most calls need not repeat.

    The call has no dropout seed yet: bad input must leave the random generator as it was.
    """
    key_scale = key_shift = value_scale = value_shift = None
    usual = type(query) is type(key) is type(value) is Tensor and key.dtype is not torch.int32
    if not usual or is_any_autocast_enabled():
        key, value = _checked_operands(query, key, value, op)
        usual = False
    mask = NO_MASK if attn_bias is None else _lowered(attn_bias, query, key, value, scored)
    bias, usual_dtype = mask.bias, query.dtype
    if not usual:
        if (cast_to := autocast.autocast_dtype(query)) is not None:
            usual_dtype = cast_to if autocast.is_eligible(query) else query.dtype
            query, key, value, mask = autocast.cast_operands(query, key, value, mask, cast_to, precision is not None)
        (key, key_scale, key_shift), (value, value_scale, value_shift) = parts_of(key), parts_of(value)
    assert not isinstance(key, QuantizedKV) and not isinstance(value, QuantizedKV)

    p = 0.0 if type(p) is int and p == 0 else checked_probability(p)
    if scale is not None:
        scale = checks.checked_number("scale", scale)
    if softcap is not None and not _LEAST_CAP <= (softcap := checks.checked_number("softcap", softcap)) <= _MOST_CAP:
        if softcap <= 0:
            raise ValueError(f"softcap must be positive or None, not {softcap}")
        softcap = _LEAST_CAP if softcap < _LEAST_CAP else _MOST_CAP
    if sinks is not None:
        checks.check_dense("sinks", sinks)
    if out is not None:
        checks.check_dense("out", out)
        checks.check_float_dtype("the dtype of out", out.dtype)
        if output_dtype is not None and output_dtype != out.dtype:
            raise ValueError(f"output_dtype is {output_dtype}, but out is {out.dtype}")
        usual_dtype = out.dtype
    elif output_dtype is not None:
        checks.check_float_dtype("output_dtype", output_dtype)
        usual_dtype = output_dtype
    if precision is not None:
        checks.check_precision(precision)
    forward_op, backward_op = (None, None) if op is None else _backend_names(op)

    needs_gradient = needs_bias_gradient = False
    if torch.is_grad_enabled():
        # Under vmap a tensor does not show whether the one that it wraps requires grad.
        quantized = key_scale is not None or value_scale is not None
        hidden = are_transforms_active() and out is None and not quantized and precision is None
        needs_bias_gradient = bias is not None and (bias.requires_grad or (hidden and _is_wrapped(bias)))
        needs_gradient = (
            query.requires_grad or key.requires_grad or value.requires_grad or needs_bias_gradient or hidden
        )
        needs_gradient = needs_gradient or (sinks is not None and sinks.requires_grad)
        if quantized and needs_gradient:
            raise ValueError("a QuantizedKV has no gradients, but a tensor has requires_grad=True: use torch.no_grad()")
        if precision is not None and needs_gradient:
            raise ValueError(
                f"precision={precision!r} has no gradients, but a tensor has requires_grad=True: use torch.no_grad()"
            )
        if out is not None and (needs_gradient or out.requires_grad):
            raise ValueError("out cannot be used when a tensor has requires_grad=True: call under torch.no_grad()")
        if mask.slopes is not None and mask.slopes.requires_grad:
            raise ValueError(
                "ALiBi slopes have requires_grad=True, but get no gradient: detach them or use a tensor bias"
            )
        # A trace is checked against one made without gradients. Its backward pass finds the LSE for itself.
        if needs_gradient and torch.jit.is_tracing():
            needs_gradient = needs_bias_gradient = False

    fields = (
        query,
        key,
        value,
        sinks,
        scale,
        softcap,
        p,
        None,
        usual_dtype,
        forward_op,
        backward_op,
        needs_lse or needs_gradient,
        needs_gradient,
        needs_bias_gradient,
        bool(batch_invariant),
        precision,
        deterministic if deterministic is None else bool(deterministic),
        key_scale,
        key_shift,
        value_scale,
        value_shift,
        mask,
        None,
    )
    return tuple.__new__(Call, fields)  # quicker than its own constructor


def _checked_operands(query: Tensor, key: KV, value: KV, op: Op) -> tuple[KV, KV]:
    for name, operand in (("query", query), ("key", parts_of(key)[0]), ("value", parts_of(value)[0])):
        checks.check_dense(name, operand)
    if isinstance(key, Tensor) and isinstance(value, Tensor) and _are_int4_words(query, key, value):
        return _from_int4_words(query, key, value, op)
    return key, value


def _lowered(attn_bias: Bias, query: Tensor, key: KV, value: KV, scored: bool = False) -> MaskSpec:
    codes = key.codes if isinstance(key, QuantizedKV) else key
    try:
        shape = query.shape
        mask = lower(attn_bias, shape[0], shape[1], codes.shape[1], query.device, query, scored)
        if mask.block_tables is not None:
            check_same_window(mask.block_tables, codes)
        return (
            mask
            if len(shape) != 5 or (mask.bias is None and mask.keep is None)
            else _in_groups(mask, shape[2], shape[3])
        )
    except (IndexError, RuntimeError, ValueError) as error:
        failure = error
    # A fault in the tensors is the likelier cause, so it is named first.
    check_operands(query, codes, parts_of(value)[0], isinstance(key, QuantizedKV), isinstance(value, QuantizedKV))
    raise failure


def _in_groups(mask: MaskSpec, groups: int, heads: int) -> MaskSpec:
    """A tensor may be [B, G * H, Mq, Mk]. That cannot be taken for [G, H, Mq, Mk], unless both mean the same."""
    return mask.map_dense(
        lambda x: x.unflatten(1, (groups, heads)) if x.ndim == 4 and x.shape[1] == groups * heads else x
    )


def parts_of(kv: KV) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The numbers or codes, the scale and the shift."""
    return (kv.codes, kv.scale, kv.shift) if isinstance(kv, QuantizedKV) else (kv, None, None)


def _are_int4_words(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return key.dtype is torch.int32 and value.dtype is torch.int32 and query.is_floating_point() and query.ndim > 0


def _from_int4_words(query: Tensor, key: Tensor, value: Tensor, op: Op) -> tuple[QuantizedKV, QuantizedKV]:
    groups = getattr(op[0] if isinstance(op, tuple | list) and op else op, "NUM_GROUPS", 1)
    if key.shape[-1:] != (groups + query.shape[-1] / 8,):
        raise ValueError(
            f"key and value of torch.int32 are INT4 rows of NUM_GROUPS={groups} words and then one for every 8 "
            f"features, but query is {list(query.shape)} and key is {list(key.shape)}"
        )
    return QuantizedKV.from_int4_words(key, groups), QuantizedKV.from_int4_words(value, groups)


def _is_wrapped(tensor: Tensor) -> bool:
    """Dynamo cannot ask, so it assumes so."""
    return torch.compiler.is_dynamo_compiling() or is_transform_wrapper(tensor)


def mask_of(attn_bias: Bias, query: Tensor, key: Tensor) -> MaskSpec:
    mask = _lowered(attn_bias, query, key, key)
    check_mask(mask, query, key)
    return mask


def checked_probability(p: Any, name: str = "p") -> float:
    if type(p) is not float:
        p = checks.checked_number(name, p)
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {p}")
    return p


def _backend_names(op: Op) -> tuple[str | None, str | None]:
    if not isinstance(op, tuple | list):
        name = _backend_name(op)
        return name, name
    if len(op) != 2:
        raise ValueError(f"op must be a backend's name or a (forward, backward) pair, not {op!r}")
    return _backend_name(op[0]), _backend_name(op[1])


def _backend_name(op: Any) -> str | None:
    if op is None or (isinstance(op, type) and issubclass(op, AnyBackend)):
        return None
    if not isinstance(op, str) or op not in dispatch.backend_names():
        raise ValueError(f"op must name one of the backends {dispatch.backend_names()}, not {op!r}")
    return str(op)
