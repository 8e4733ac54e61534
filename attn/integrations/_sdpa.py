"""`scaled_dot_product_attention`, with torch's signature and layouts."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from attn.api.arguments import checked_probability
from attn.api.attention import memory_efficient_attention
from attn.bias import AttentionBias, LowerTriangularFromBottomRightMask, LowerTriangularMask, SequenceMask
from attn.bias._checks import is_causal_bias
from attn.core.arithmetic import broadcasts_to, larger
from attn.core.checks import check_dense, check_device, check_float_dtype
from attn.core.symbolic import as_node, has_proxy
from attn.core.torch_private import is_exporting, known_length_bounds, ragged_dim
from attn.integrations._context_parallel import refuse_context_parallel

_CAUSAL = LowerTriangularMask()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` on attn's kernels.

    The kernels write [B, L, H, Ev], so a model that projects to that layout and transposes causes no copy. With a
    contiguous `query` the result is copied once, unless there is no `attn_mask` and `key` and `value` are contiguous
    with as many heads. Inputs are copied only if `key` and `value` differ in heads, or if several batch dimensions
    cannot be viewed as one. A mask over queries and keys is never copied: if it cannot be viewed with two batch
    dimensions, the call is split over the leading ones.

    Args:
        query: [..., H, L, E], or a jagged [B, H, j, E]. Dimensions before L broadcast, and may be absent.
        key: [..., H, S, E].
        value: [..., H, S, Ev].
        attn_mask: Broadcasts to [..., H, L, S]. A bool one keeps the keys where it is True, and a float one is added
            to the scores. Or torch's `causal_upper_left` or `causal_lower_right`.
        dropout_p: It applies whenever it is above 0.
        is_causal: Query i sees key j when j <= i. With `attn_mask`, both apply.
        scale: E ** -0.5 if None.
        enable_gqa: Lets the heads of `key` and `value` be divisors of the query's.

    Returns:
        [..., H, L, Ev], contiguous if `query` is. A row that sees no key is 0.
    """
    if has_proxy(query, key, value):
        return as_node(scaled_dot_product_attention, locals())
    refuse_context_parallel()
    _check_flag("is_causal", is_causal)
    _check_flag("enable_gqa", enable_gqa)
    if isinstance(query, Tensor) and query.is_nested:
        return _jagged_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if attn_mask is None and type(dropout_p) is float and 0 <= dropout_p <= 1 and is_usual(query, key, value):
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        causal = _CAUSAL if is_causal else None
        return memory_efficient_attention(query, key, value, causal, dropout_p, scale).transpose(1, 2)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_dense(name, tensor)
        if tensor.ndim < 2:
            raise ValueError(f"{name} must be [..., length, head dim], not {list(tensor.shape)}")
    given = query, key, value
    rank, contiguous = max(query.ndim, key.ndim, value.ndim), _is_contiguous(query)
    batch = _batch_shape(query, key, value)
    query, key, value = _match_heads([_one_batch_dim(tensor, batch) for tensor in (query, key, value)], enable_gqa)
    shape = (*batch, *query.shape[1:3], value.shape[3])[-rank:]
    dense = attn_mask is not None and not is_causal_bias(attn_mask)
    if dense:
        _check_mask_kind(attn_mask, batch)

    operands = query, key, value
    # A DTensor may be sharded over its heads, which then cannot join its batch.
    heads_can_join = attn_mask is None and query.shape[1] == key.shape[1] and not hasattr(query, "to_local")
    try:
        if dense and attn_mask is not None and _would_be_copied(attn_mask, batch):
            query, key, value = (tensor.unflatten(0, batch) for tensor in operands)
            out = _in_batch_dims(query, key, value, attn_mask, is_causal, dropout_p, scale)
            return out.contiguous() if contiguous else out
        bias = _bias_of(attn_mask, is_causal, batch, query.shape[2], key.shape[2])
        if heads_can_join and all(_is_contiguous(tensor) for tensor in operands):
            # With the heads counted as batch elements, the result is written straight into torch's layout.
            query, key, value = (tensor.flatten(0, 1) for tensor in operands)
            return memory_efficient_attention(query, key, value, bias, dropout_p, scale).view(shape)
        query, key, value = (tensor.transpose(1, 2) for tensor in operands)
        out = memory_efficient_attention(query, key, value, bias, dropout_p, scale).transpose(1, 2).view(shape)
    except ValueError as error:
        raise _in_torchs_terms(error, *given, attn_mask, dropout_p, (*shape[:-1], given[1].shape[-2])) from None
    return out.contiguous() if contiguous else out


def is_usual(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether they are [B, H, L, E] as a model's projections leave them, so that three views make them ours."""
    if torch.compiler.is_compiling() or not type(query) is type(key) is type(value) is Tensor or key.is_nested:
        return False
    mine, theirs = query.shape, key.shape
    if len(mine) != 4 or len(theirs) != 4 or value.is_nested or theirs != value.shape:
        return False
    return mine[0] == theirs[0] and mine[1] == theirs[1] and mine[3] == theirs[3] > 0 and not query.is_contiguous()


def _check_flag(name: str, flag: Any) -> None:
    """torch.compile guards a branch, but other tracers freeze it. To a strict export, a SymBool's type is bool."""
    if flag is not True and flag is not False and (is_exporting() or isinstance(flag, Tensor | torch.SymBool)):
        raise ValueError(f"{name} must be a bool that no size or tensor decides: a traced program would freeze it")


def _is_contiguous(tensor: Tensor) -> bool:
    """`Tensor.is_contiguous` also asks whether it is empty, which a compiler may not know."""
    if not torch.compiler.is_compiling():
        return tensor.is_contiguous()
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    span = least_span = 1  # torch's own strides count a size of 0 as 1, and those of a view may not
    for size, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        if not (guard_or_false(size == 1) or guard_or_false(stride == span) or guard_or_false(stride == least_span)):
            return False
        span, least_span = span * size, least_span * larger(size, 1)
    return True


def _would_be_copied(mask: Tensor, batch: tuple[int, ...]) -> bool:
    """Whether joining the batch dimensions would fill out queries x keys."""
    if len(batch) < 2 or mask.ndim < 4 or mask.shape[-2] == 1 or mask.shape[-1] == 1:
        return False
    strides = mask.expand(*batch, -1, -1, -1).stride()
    dims = [(size, strides[dim]) for dim, size in enumerate(batch) if size != 1]
    return 0 not in batch and any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(dims))


def _in_batch_dims(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, is_causal: bool, p: float, scale: float | None
) -> Tensor:
    """A call has room for two batch dimensions, the second as its groups of heads. Any more take a call each."""
    mask = mask[(None,) * (query.ndim - mask.ndim)]
    if query.ndim > 5:
        parts = zip(query, key, value, mask.expand(query.shape[0], *mask.shape[1:]), strict=True)
        return torch.stack([_in_batch_dims(q, k, v, m, is_causal, p, scale) for q, k, v, m in parts])
    query, key, value = (tensor.movedim(3, 1) for tensor in (query, key, value))
    return memory_efficient_attention(query, key, value, _dense_bias(mask, is_causal), p, scale).movedim(1, 3)


def _in_torchs_terms(
    error: ValueError, query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout_p: Any, scores: tuple[int, ...]
) -> ValueError:
    """The main call's error, with this function's names and shapes. Found afterwards, so a good call pays nothing."""
    shapes = f"query is {list(query.shape)}, key {list(key.shape)}, value {list(value.shape)}"
    if key.shape[-2] != value.shape[-2]:
        return ValueError(f"key and value must have the same length: {shapes}")
    if query.shape[-1] != key.shape[-1]:
        return ValueError(f"query and key must have the same head dim: {shapes}")
    if key.shape[-1] == 0 or value.shape[-1] == 0:
        return ValueError(f"head dims must be at least 1: {shapes}")
    if query.is_nested and query.shape[0] != key.shape[0]:
        return ValueError(f"query and key must have the same number of sequences: {shapes}")
    try:
        checked_probability(dropout_p, "dropout_p")
        if mask is not None and not is_causal_bias(mask):
            _check_mask(mask, scores, query.device)
    except ValueError as renamed:
        return renamed
    return error


def _check_mask_kind(mask: Any, batch: tuple[int, ...]) -> None:
    check_dense("attn_mask", mask)
    if mask.dtype is not torch.bool and not mask.is_floating_point():
        raise ValueError(f"attn_mask must be bool or float, not {mask.dtype}")
    if not broadcasts_to(mask.shape[:-3], batch):
        raise ValueError(f"attn_mask of shape {list(mask.shape)} does not broadcast to the batch, {list(batch)}")


def _check_mask(mask: Tensor, scores: tuple[int, ...], device: torch.device) -> None:
    check_device("attn_mask", mask, device)
    if mask.dtype is not torch.bool:
        check_float_dtype("the dtype of attn_mask, unless bool,", mask.dtype)
    if not broadcasts_to(mask.shape[-1 - len(scores) :], (1, *scores)):
        raise ValueError(f"attn_mask of shape {list(mask.shape)} does not broadcast to the scores, {list(scores)}")


def _batch_shape(*tensors: Tensor) -> tuple[int, ...]:
    query, key, value = (tuple(tensor.shape[:-3]) for tensor in tensors)
    if query == key == value:
        return query
    try:
        return tuple(torch.broadcast_shapes(query, key, value))
    except RuntimeError:
        shapes = [list(tensor.shape) for tensor in tensors]
        raise ValueError(
            f"the batch dimensions of query, key and value must broadcast, but they are {shapes}"
        ) from None


def _one_batch_dim(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if tensor.ndim == 4 and tuple(tensor.shape[:1]) == batch:
        return tensor
    rest = (1, 1, 1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *rest).reshape(math.prod(batch), *rest)


def _match_heads(operands: list[Tensor], enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives K and V one number of heads, which divides the query's. torch lets all three differ."""
    query, key, value = operands
    counts = query.shape[1], key.shape[1], value.shape[1]
    if counts[0] == counts[1] == counts[2]:
        return query, key, value
    heads = counts[0] if enable_gqa else max(counts)
    if not all(count and heads % count == 0 if enable_gqa else count == 1 or count == heads for count in counts):
        rule = "those of key and value must divide the query's" if enable_gqa else "that needs enable_gqa=True"
        raise ValueError(f"query, key and value have {counts[0]}, {counts[1]} and {counts[2]} heads: {rule}")
    if counts[1] != counts[2]:
        shared = math.lcm(counts[1], counts[2])
        key, value = (tensor.repeat_interleave(shared // tensor.shape[1], 1) for tensor in (key, value))
    return query.expand(-1, heads, -1, -1), key, value


def _bias_of(
    mask: Any, is_causal: bool, batch: tuple[int, ...], queries: int, keys: int
) -> AttentionBias | Tensor | None:
    if mask is None:
        return LowerTriangularMask() if is_causal else None
    if is_causal_bias(mask):
        return _causal_bias(mask, is_causal, queries, keys)
    leading = tuple(mask.shape[:-3])
    return _dense_bias(_one_batch_dim(mask, leading if math.prod(leading) == 1 else batch), is_causal)


def _dense_bias(mask: Tensor, is_causal: bool) -> AttentionBias | Tensor:
    if not is_causal:
        return mask
    return LowerTriangularMask() & mask if mask.dtype is torch.bool else LowerTriangularMask() + mask


def _causal_bias(mask: Any, is_causal: bool, queries: int, keys: int) -> AttentionBias:
    if is_causal:
        raise ValueError("attn_mask is already a CausalBias, so is_causal must be False")
    if mask.seq_len_q != queries or mask.seq_len_kv != keys:
        raise ValueError(f"attn_mask is {mask.seq_len_q} by {mask.seq_len_kv}, but the scores are {queries} by {keys}")
    return LowerTriangularFromBottomRightMask() if mask.variant.name == "LOWER_RIGHT" else LowerTriangularMask()


def _jagged_attention(
    query: Any, key: Any, value: Any, mask: Any, p: float, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor:
    if mask is not None:
        raise ValueError("attn_mask must be None when query is nested")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        jagged = isinstance(tensor, Tensor) and tensor.layout is torch.jagged
        if not jagged or tensor.ndim != 4 or ragged_dim(tensor) != 2 or tensor.lengths() is not None:  # type: ignore[attr-defined]
            raise ValueError(f"query is nested, so {name} must be a jagged [B, H, j, E] with no gaps between sequences")
    if key.shape[2] != value.shape[2]:
        raise ValueError("key and value must be jagged by the same offsets tensor")
    bias = SequenceMask(
        cu_seqlens_q=query.offsets().int(), cu_seqlens_k=key.offsets().int(), causal=bool(is_causal), offset=0
    )
    q, k, v = (
        rows.transpose(1, 2) for rows in _match_heads([x.values()[None] for x in (query, key, value)], enable_gqa)
    )
    try:
        out = memory_efficient_attention(q, k, v, bias, p, scale)
    except ValueError as error:
        raise _in_torchs_terms(error, query, key, value, None, p, ()) from None
    return torch.nested.nested_tensor_from_jagged(out[0], query.offsets(), **known_length_bounds(query)).transpose(1, 2)
