"""What each layer of a paged cache holds. Layers that are alike share their tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from attn.bias._steps import note_window
from attn.cache import _checks as checks
from attn.cache._store import Quantization, Store, quantization_of
from attn.cache._write import Cache
from attn.core.arithmetic import ceil_div
from attn.core.mask import MAX_LENGTH
from attn.core.quantized import QuantizedKV


class LayerKind(NamedTuple):
    """A layer's options, checked."""

    pages: int
    window_left: int | None
    kv_heads: int
    head_dim: int
    value_dim: int
    key_format: Quantization | None
    value_format: Quantization | None
    values_in_keys: bool


class Layer(NamedTuple):
    keys: Cache
    values: Cache
    stores: dict[str, Store]  # "key", and "value" unless the values are in the keys
    place: int  # among the layers of its stores


def kinds_of(layers: int, options: Mapping[str, Any]) -> list[LayerKind]:
    """Each option is one value for all layers, or a list with an entry for each."""
    lists = {name: option for name, option in options.items() if isinstance(option, list | tuple)}
    for name, entries in lists.items():
        if len(entries) != layers:
            raise ValueError(f"{name} must have an entry for each of the {layers} layers, not {len(entries)}")
    kinds: list[LayerKind] = []
    for layer in range(layers):
        try:
            kinds.append(kind := _checked(**{**options, **{name: entries[layer] for name, entries in lists.items()}}))
        except ValueError as error:
            raise ValueError(f"in layer {layer}, {error}" if lists else str(error)) from None
        first = [each.window_left for each in kinds].index(kind.window_left)
        if kinds[first].pages != kind.pages:
            raise ValueError(
                f"layers {first} and {layer} both have window_left={kind.window_left}, so they share a page table "
                f"and must have the same pages, not {kinds[first].pages} and {kind.pages}"
            )
    return kinds


def allocate(kinds: list[LayerKind], page_size: int, dtype: torch.dtype, device: torch.device) -> list[Layer]:
    stores = {}
    for kind in dict.fromkeys(kinds):
        rows = kinds.count(kind), kind.pages, page_size, kind.kv_heads
        stores[kind] = {"key": Store((*rows, kind.head_dim), kind.key_format, dtype, device)}
        if not kind.values_in_keys:
            stores[kind]["value"] = Store((*rows, kind.value_dim), kind.value_format, dtype, device)
    layers = []
    for layer, kind in enumerate(kinds):
        own, place = stores[kind], kinds[:layer].count(kind)
        keys = own["key"].layers[place]
        note_window(kind.window_left, keys.codes if isinstance(keys, QuantizedKV) else keys)
        values = _first_features(keys, kind.value_dim) if kind.values_in_keys else own["value"].layers[place]
        layers.append(Layer(keys, values, own, place))
    return layers


def _checked(
    pages: Any,
    window_left: Any,
    kv_heads: Any,
    head_dim: Any,
    value_dim: Any,
    key_format: Any,
    value_format: Any,
    values_in_keys: Any,
) -> LayerKind:
    head_dim = checks.integer("head_dim", head_dim, 1)
    value_dim = head_dim if value_dim is None else checks.integer("value_dim", value_dim, 1)
    keys = quantization_of("key_format", key_format, head_dim)
    values = quantization_of("value_format", value_format, value_dim)
    if values_in_keys:
        _check_values_in_keys(keys, values, head_dim, value_dim)
    window = None if window_left is None else checks.integer("window_left", window_left, 0, MAX_LENGTH)
    pages, kv_heads = checks.integer("pages", pages, 1), checks.integer("kv_heads", kv_heads, 1)
    return LayerKind(pages, window, kv_heads, head_dim, value_dim, keys, values, bool(values_in_keys))


def _check_values_in_keys(
    keys: Quantization | None, values: Quantization | None, head_dim: int, value_dim: int
) -> None:
    if values is not None:
        raise ValueError(f"with values_in_keys, value_format must be None, not {values}")
    if value_dim > head_dim:
        raise ValueError(f"with values_in_keys, value_dim must be at most head_dim, {head_dim}, not {value_dim}")
    if keys is not None:
        unit = head_dim // keys.groups if keys.groups > 1 else 2 if keys.format == "int4" else 1
        if value_dim % unit:
            raise ValueError(f"with values_in_keys and {keys}, value_dim must be a multiple of {unit}, not {value_dim}")


def _first_features(keys: Cache, features: int) -> Cache:
    if not isinstance(keys, QuantizedKV):
        return keys[..., :features]
    width, groups = (ceil_div(size * features, keys.shape[-1]) for size in (keys.codes.shape[-1], keys.groups))
    shift = None if keys.shift is None else keys.shift[..., :groups]
    return QuantizedKV(keys.codes[..., :width], keys.format, keys.scale[..., :groups], shift)
