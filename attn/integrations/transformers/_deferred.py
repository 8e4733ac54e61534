"""Attention as an op that chooses its mask when it runs.

The fastest mask depends on `Pattern.tally`, which is data. Branching on that would break a compiled graph, so these
ops branch inside, and a compiled model launches the same kernels as an eager one.
"""

from typing import Any

import torch
from torch import Tensor

from attn import attention_backward, memory_efficient_attention_forward_requires_grad
from attn.api.autocast import autocast_dtype, cast_kv
from attn.integrations.transformers._pattern import Pattern

# The tensors come first, and the differentiable ones first of all.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? seed, Tensor? offsets, Tensor? padding, "
    "Tensor? documents, Tensor starts, Tensor? ends, Tensor tally, "
    "SymInt? left, SymInt? right, float p, float? scale, float? softcap"
)
_TENSORS = _ARGUMENTS.count("Tensor")
_TAGS = (torch.Tag.cudagraph_unsafe,)  # a replay would keep the choice that was made at capture


def deferred_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    p: float,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    if (dtype := autocast_dtype(query)) is not None and query.dtype is not torch.float64:
        query, key, value = query.to(dtype), cast_kv(key, dtype), cast_kv(value, dtype)
    left, right, offset, *tables = pattern
    seed = torch.randint(1 << 62, (1,), device=query.device) if p > 0 else None
    offsets = offset if isinstance(offset, Tensor) else None
    tensors = query, key, value, sinks, seed, offsets, *tables
    return torch.ops.attn.deferred_forward(*tensors, left, right, float(p), scale, softcap)[0]


def _resolve(arguments: tuple[Any, ...], *others: Tensor) -> tuple[list[Tensor], dict[str, Any]]:
    """`others`, Q, K and V in the layout of the chosen mask, and the rest of the call."""
    query, key, value, sinks, seed, offsets, *tables, tally, left, right, p, scale, softcap = arguments
    pattern = Pattern(left, right, 0 if offsets is None else offsets, *tables)._replace(tally=int(tally))
    mask, tensors = pattern.arrange(*others, query, key, value)
    return tensors, {"attn_bias": mask, "p": p, "scale": scale, "softcap": softcap, "sinks": sinks, "seed": seed}


@torch.library.custom_op(
    "attn::deferred_forward", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)", tags=_TAGS
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The LSE is flat, since its layout depends on the mask."""
    (query, key, value), options = _resolve(arguments)
    out, lse = memory_efficient_attention_forward_requires_grad(query, key, value, **options)
    return out.view(*arguments[0].shape[:-1], value.shape[-1]), lse.flatten()


@torch.library.custom_op(
    "attn::deferred_backward",
    mutates_args=(),
    schema=f"(Tensor dout, Tensor out, Tensor lse, {_ARGUMENTS}) -> Tensor[]",
    tags=_TAGS,
)
def _backward(dout: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    (dout, out, query, key, value), options = _resolve(arguments, dout, out)
    lse = lse.view(query.shape[0], query.shape[2], query.shape[1])
    dq, dk, dv, _, dsinks = attention_backward(dout, out, lse, query, key, value, **options)
    pairs = zip((dq, dk, dv, dsinks), arguments, strict=False)
    return [gradient.contiguous().view(given.shape) for gradient, given in pairs if gradient is not None]


@_forward.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, rows, heads, _size = query.shape
    lse = query.new_empty(batch * heads * rows, dtype=torch.promote_types(query.dtype, torch.float32))
    return query.new_empty(batch, rows, heads, value.shape[-1]), lse


@_backward.register_fake
def _(dout: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    return [given.new_empty(given.shape) for given in arguments[:4] if given is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:]


def _differentiate(ctx: Any, dout: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    gradients = _backward(dout, *ctx.saved_tensors, *ctx.options)
    return *gradients, *[None] * (_TENSORS + len(ctx.options) - len(gradients))


_forward.register_autograd(_differentiate, setup_context=_save)
