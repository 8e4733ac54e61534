"""The checks of a write. `check_job` is met only by a write whose key is new, and `check_apart` by every one."""

from typing import Any

import torch
from torch import Tensor

from attn.cache import _checks as checks
from attn.cache._job import Job, Rotation, five_dimensional, without_expanded_heads
from attn.core.bound_tensor import broadcast_strides
from attn.core.checks import check_dense, check_device, check_float_dtype, check_float_tensor
from attn.core.overlap import overlapping_pairs
from attn.core.quantized import features_in


def check_job(job: Any) -> None:
    query, keys, values, places, rotation = job
    key = keys.source
    tokens = count_tokens(key)
    for name, table in (("slots", places.slots), ("positions", places.positions)):
        if table is not None or (name == "slots" and places.q_starts is None):
            checks.index_tensor(name, table, (tokens,), key.device)
    _check_into_cache("key", keys, key)
    if values.source is not None or values.target is not None:
        _check_into_cache("value", values, key)
        if keys.target.shape[:2] != values.target.shape[:2]:
            sizes = [list(cache.shape[:2]) for cache in (keys.target, values.target)]
            raise ValueError(f"key_cache and value_cache must have the same pages, not {sizes[0]} and {sizes[1]}")
    if query.source is not None:
        _check_tokens("query", query.source, key)
        if query.source.shape[-1] != key.shape[-1]:
            raise ValueError(f"query and key must have one head dim, not {query.source.shape[-1]} and {key.shape[-1]}")
        check_float_tensor("out", query.target, query.source.shape, key.device)
        _check_target("out", query.target)
    _check_rotation(rotation, key)


def count_tokens(key: Tensor) -> int:
    check_dense("key", key)
    if not 3 <= key.ndim <= 5:
        raise ValueError(f"key must be [tokens, H, K] or [B, M, (G,) H, K], not {list(key.shape)}")
    return key.shape[0] if key.ndim == 3 else key.shape[0] * key.shape[1]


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


def _check_target(name: str, tensor: Any) -> None:
    checks.writable(name, tensor)
    _check_no_gradient(name, tensor)


def _check_into_cache(name: str, transfer: Any, key: Tensor) -> None:
    tokens, rows, cache_name, quantized = transfer.source, transfer.target, f"{name}_cache", transfer.scale is not None
    _check_tokens(name, tokens, key)
    check_dense(cache_name, rows)
    check_device(cache_name, rows, key.device)
    if not quantized:
        check_float_dtype(f"the dtype of {cache_name}, unless it is a QuantizedKV,", rows.dtype)
    shape = [*rows.shape[:-1], features_in(rows)] if quantized else list(rows.shape)
    head_shape = list(tokens.shape[1 if tokens.ndim == 3 else 2 :])
    if shape[2:] != head_shape:
        raise ValueError(f"{cache_name} must be [pages, page_size] followed by {name}'s {head_shape}, not {shape}")
    viewed = five_dimensional(without_expanded_heads(transfer))
    _check_target(cache_name, viewed.target)
    if viewed.fitted:
        _check_fitted(cache_name, *viewed[1:4])


def _check_fitted(name: str, codes: Any, scale: Any, shift: Tensor | None) -> None:
    if scale.shape[2:4] != codes.shape[2:4]:
        raise ValueError(f"{name} has a scale for each slot, so it needs one for each head as well")
    if shift is None and codes.dtype is torch.uint8:
        raise ValueError(f"{name} has unsigned int4 codes and a scale for each slot, so it needs a shift as well")
    _check_target(f"the scale of {name}", scale)
    if shift is not None:
        _check_target(f"the shift of {name}", shift)


def _check_rotation(rotation: Rotation, key: Tensor) -> None:
    frequencies, first = rotation.frequencies, rotation.first_feature
    if frequencies is None:
        return
    check_device("rope.frequencies", frequencies, key.device)
    _check_no_gradient("rope.frequencies", frequencies)
    if (end := first + 2 * frequencies.shape[0]) > key.shape[-1]:
        raise ValueError(f"rope turns features {first} to {end}, but the head dim is {key.shape[-1]}")


def written_and_read(job: Job) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Its tensors, by the names that errors give them."""
    written = {"out": job.query.target, "key_cache": job.key.target, "value_cache": job.value.target}
    read = {"key": job.key.source, "value": job.value.source, "rope.frequencies": job.rotation.frequencies}
    read |= job.places._asdict() | {"query": job.query.source}
    for name, transfer in (("key_cache", job.key), ("value_cache", job.value)):
        coefficients = {f"the scale of {name}": transfer.scale, f"the shift of {name}": transfer.shift}
        (written if five_dimensional(transfer).fitted else read).update(coefficients)
    return _present(written), _present(read)


def _present(tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def check_apart(names: list[str], written: tuple[Tensor, ...], read: tuple[Tensor, ...]) -> None:
    """Programs run in any order, so none may write what another reads or writes. `out` may be `query` itself."""
    tensors = written + read
    for first, second in overlapping_pairs(tensors, len(written)):
        if (names[first], names[second]) != ("out", "query") or not _are_one_view(tensors[first], tensors[second]):
            sharer = "itself" if first == second else names[second]
            raise ValueError(f"{names[first]} is written to, so it must not share memory with {sharer}")


def _are_one_view(a: Tensor, b: Tensor) -> bool:
    if a.data_ptr() != b.data_ptr() or a.dtype is not b.dtype:
        return False
    return a.stride() == b.stride() or broadcast_strides(a) == broadcast_strides(b)
