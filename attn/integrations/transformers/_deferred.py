"""Attention as an op that chooses its mask when it runs.

The fastest mask depends on `Pattern.extents` and `tally`, which are data. Branching on them would break a compiled
graph, so these ops branch inside, and a compiled model launches the same kernels as an eager one.
"""

from typing import Any

import torch
from torch import Tensor

from attn import attention_backward, memory_efficient_attention_forward_requires_grad
from attn.api.autocast import autocast_dtype, cast_kv
from attn.integrations.transformers._documents import Documents
from attn.integrations.transformers._pattern import Pattern, end_to_end

# The tensors come first, and the differentiable ones first of all.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? seed, Tensor? offsets, Tensor? padding, "
    "Tensor? starts, Tensor? ends, Tensor? cu_seqlens_q, Tensor? key_starts, Tensor? key_ends, Tensor? extents, "
    "Tensor? tally, SymInt? left, SymInt? right, SymInt offset, bool holes, float p, float? scale, float? softcap, "
    "bool? deterministic"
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
    deterministic: bool | None,
) -> Tensor:
    if (dtype := autocast_dtype(query)) is not None and query.dtype is not torch.float64:
        query, key, value = query.to(dtype), cast_kv(key, dtype), cast_kv(value, dtype)
    seed = torch.randint(1 << 62, (1,), device=query.device) if p > 0 else None
    offsets, offset = (pattern.offset, 0) if isinstance(pattern.offset, Tensor) else (None, pattern.offset)
    documents = (None, None, None) if pattern.documents is None else pattern.documents
    tables = pattern.padding, pattern.starts, pattern.ends, *documents, pattern.extents, pattern.tally
    options = pattern.left, pattern.right, offset, pattern.holes, float(p), scale, softcap, deterministic
    return torch.ops.attn.deferred_forward(query, key, value, sinks, seed, offsets, *tables, *options)[0]


def _resolve(arguments: tuple[Any, ...], *others: Tensor) -> tuple[list[Tensor], dict[str, Any]]:
    """`others`, Q, K and V in the layout of the chosen mask, and the rest of the call."""
    query, key, value, sinks, seed, offsets, padding, starts, ends, *tables, extents, tally = arguments[:_TENSORS]
    left, right, offset, holes, p, scale, softcap, _ = arguments[_TENSORS:]
    band = left, right, offset if offsets is None else offsets
    documents = None if tables[0] is None else Documents(*tables)
    shape = query.shape[0], query.shape[1], key.shape[1]
    pattern = Pattern(*shape, *band, padding, starts, ends, holes, documents, None, extents, tally).settled()
    tensors = [x if pattern.documents is None else end_to_end(x) for x in (*others, query, key, value)]
    mask = pattern.fastest()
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
    dq, dk, dv, _, dsinks = attention_backward(
        dout, out, lse, query, key, value, **options, deterministic=arguments[-1]
    )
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
