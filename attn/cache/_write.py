"""`write_kv`, and the checks that every write passes."""

from typing import Any

import torch
from torch import Tensor

from attn.bias._steps import check_not_ended
from attn.cache import _checks as checks
from attn.cache._job import Destinations, Job, Rotation, Transfer
from attn.cache._rope import Rope
from attn.cache._run import run
from attn.core.checks import check_dense, check_device, check_float_dtype, check_float_tensor
from attn.core.quantized import QuantizedKV

Cache = Tensor | QuantizedKV


def write_kv(
    key: Tensor,
    value: Tensor | None,
    key_cache: Cache,
    value_cache: Cache | None,
    slots: Tensor,
    *,
    query: Tensor | None = None,
    rope: Rope | None = None,
    positions: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor | None:
    """Writes new tokens into a cache, in one kernel that also applies RoPE and quantizes.

    Args:
        key: [tokens, H, K], or [B, M, (G,) H, K] for B * M tokens, with any strides.
        value: Like `key`, with its own head dim. None, like `value_cache`, if the values are part of the keys.
        key_cache, value_cache: [pages, page_size, (G,) H, K], with any strides. The coefficients of a `QuantizedKV`
            are fitted to each token if it has them for each slot and head. Otherwise they are used as they are,
            and values past their range saturate.
        slots: [tokens], int32 or int64: `page * page_size + row`. A slot of -1 is padding, and is skipped.
        query: Like `key`, with its own heads, to be turned by `rope` as well.
        rope: Turns the query, and the key before it is stored. It needs `positions`, [tokens].
        out: Where the turned query goes. It may be `query` itself, but shares no memory with anything else.

    Returns:
        The turned query, if one is given.

    Raises:
        ValueError: If a token cannot land: its slot is outside the cache or another token's, or fixed coefficients
            cannot hold it. The kernel cannot raise, so on a GPU a later call does.
    """
    tokens = count_tokens(key)
    checks.index_tensor("slots", slots, (tokens,), key.device)
    check_not_ended("slots", slots)
    if (rope is None) != (positions is None):
        raise ValueError(f"rope and positions go together, but {'rope' if rope is None else 'positions'} is None")
    if positions is not None:
        checks.index_tensor("positions", positions, (tokens,), key.device)
        positions = positions.contiguous()
    return write(query, key, value, key_cache, value_cache, Destinations(slots.contiguous(), positions), rope, out)


def count_tokens(key: Tensor) -> int:
    check_dense("key", key)
    if not 3 <= key.ndim <= 5:
        raise ValueError(f"key must be [tokens, H, K] or [B, M, (G,) H, K], not {list(key.shape)}")
    return key.shape[0] if key.ndim == 3 else key.shape[0] * key.shape[1]


def write(
    query: Tensor | None,
    key: Tensor,
    value: Tensor | None,
    key_cache: Cache,
    value_cache: Cache | None,
    places: Destinations,
    rope: Rope | None,
    out: Tensor | None,
) -> Tensor | None:
    """Checks all but `places` and the rank of `key`, and only then writes."""
    keys, values, queries = _into_cache("key", key, key_cache, key), Transfer(), Transfer()
    if value is not None or value_cache is not None:
        values = _into_cache("value", value, value_cache, key)
        assert keys.target is not None and values.target is not None
        if keys.target.shape[:2] != values.target.shape[:2]:
            sizes = [list(cache.shape[:2]) for cache in (keys.target, values.target)]
            raise ValueError(f"key_cache and value_cache must have the same pages, not {sizes[0]} and {sizes[1]}")
    if query is not None:
        _check_tokens("query", query, key)
        if query.shape[-1] != key.shape[-1]:
            raise ValueError(f"query and key must have one head dim, not {query.shape[-1]} and {key.shape[-1]}")
        if out is None:
            out = query.new_empty(query.shape)
        else:
            check_float_tensor("out", out, query.shape, key.device)
            _check_target("out", out)
        queries = Transfer(_five_dimensional(query), _five_dimensional(out))
    elif out is not None:
        raise ValueError("out is for the turned query, but query is None")
    run(Job(queries, keys, values, places, Rotation() if rope is None else _rotation(rope, key)))
    return out


def _five_dimensional(tensor: Tensor) -> Tensor:
    if tensor.ndim == 3:
        return tensor[None, :, None]
    return tensor.unsqueeze(2) if tensor.ndim == 4 else tensor


def _check_tokens(name: str, tensor: Any, key: Tensor) -> None:
    check_dense(name, tensor)
    check_float_dtype(f"the dtype of {name}", tensor.dtype)
    check_device(name, tensor, key.device)
    leading = 1 if key.ndim == 3 else 2
    if tensor.ndim != key.ndim or tensor.shape[:leading] != key.shape[:leading]:
        raise ValueError(f"{name} must have the rank and tokens of key, {list(key.shape)}, not {list(tensor.shape)}")
    if 0 in tensor.shape[leading:]:
        raise ValueError(f"{name} must have at least one head and feature, not shape {list(tensor.shape)}")
    _check_no_gradient(name, tensor)


def _check_no_gradient(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} has requires_grad=True, but a write has no gradient: call under torch.no_grad()")


def _check_target(name: str, tensor: Tensor) -> None:
    checks.writable(name, tensor)
    _check_no_gradient(name, tensor)


def _into_cache(name: str, tokens: Any, cache: Any, key: Tensor) -> Transfer:
    _check_tokens(name, tokens, key)
    cache_name, quantized = f"{name}_cache", isinstance(cache, QuantizedKV)
    rows = cache.codes if quantized else cache
    check_dense(cache_name, rows)
    check_device(cache_name, rows, key.device)
    if not quantized:
        check_float_dtype(f"the dtype of {cache_name}, unless it is a QuantizedKV,", rows.dtype)
    head_shape = tokens.shape[1 if tokens.ndim == 3 else 2 :]
    if cache.shape[2:] != head_shape:
        raise ValueError(
            f"{cache_name} must be [pages, page_size] followed by {name}'s {list(head_shape)}, not {list(cache.shape)}"
        )

    source, target = _five_dimensional(tokens), _five_dimensional(rows)
    scale = shift = None
    if quantized:
        scale = _coefficients(cache.scale, rows.ndim)
        shift = None if cache.shift is None else _coefficients(cache.shift, rows.ndim)
    if source.stride(3) == 0 and target.stride(3) == 0:  # xformers' GQA: both are one head, expanded
        source, target = source[:, :, :, :1], target[:, :, :, :1]
        scale, shift = (None if tensor is None else tensor[:, :, :, :1] for tensor in (scale, shift))
    _check_target(cache_name, target)
    fitted = scale is not None and cache.scale.ndim >= rows.ndim - 1 and _is_fitted(cache_name, target, scale, shift)
    return Transfer(source, target, scale, shift, fitted)


def _coefficients(tensor: Tensor, rank: int) -> Tensor:
    return _five_dimensional(tensor if tensor.ndim == rank else tensor[(None,) * (rank - tensor.ndim)])


def _is_fitted(name: str, codes: Tensor, scale: Tensor, shift: Tensor | None) -> bool:
    """Whether each slot has its own coefficients."""
    if any(codes.shape[axis] > 1 and (scale.shape[axis] == 1 or scale.stride(axis) == 0) for axis in (0, 1)):
        return False
    if scale.shape[2:4] != codes.shape[2:4]:
        raise ValueError(f"{name} has a scale for each slot, so it needs one for each head as well")
    if shift is None and codes.dtype is torch.uint8:
        raise ValueError(f"{name} has unsigned int4 codes and a scale for each slot, so it needs a shift as well")
    _check_target(f"the scale of {name}", scale)
    if shift is not None:
        _check_target(f"the shift of {name}", shift)
    return True


def _rotation(rope: Rope, key: Tensor) -> Rotation:
    if not isinstance(rope, Rope):
        raise ValueError(f"rope must be a Rope or None, not {type(rope).__name__}")
    check_device("rope.frequencies", rope.frequencies, key.device)
    _check_no_gradient("rope.frequencies", rope.frequencies)
    end = rope.first_feature + 2 * rope.frequencies.shape[0]
    if end > key.shape[-1]:
        raise ValueError(f"rope turns features {rope.first_feature} to {end}, but the head dim is {key.shape[-1]}")
    return Rotation(rope.frequencies.contiguous(), rope.interleaved, rope.first_feature, float(rope.magnitude))
