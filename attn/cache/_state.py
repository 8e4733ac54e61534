"""A cache's calibration as a dictionary. Files hold these, so a change of meaning needs a new version."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attn.cache._layers import Layer
from attn.cache._store import Store

ALIKE, BY_LAYER = VERSIONS = 1, 2


def state_of(layers: Sequence[Layer]) -> dict[str, Any]:
    """Windows are no part of it, so scales that were found without them serve a cache that has them."""
    formats = [_format_of(layer) for layer in layers]
    if all(each == formats[0] for each in formats):
        state = {"version": ALIKE, "layers": len(layers), **formats[0]}
        for name in _scales_of(layers[0]):
            state[f"{name}.scale"] = torch.stack([_scales_of(layer)[name] for layer in layers])
        return state
    state = {"version": BY_LAYER, "layers": len(layers)}
    for number, layer in enumerate(layers):
        entries = formats[number] | {f"{name}.scale": scales.clone() for name, scales in _scales_of(layer).items()}
        state |= {f"{number}.{entry}": value for entry, value in entries.items()}
    return state


def calibrations_in(state: Any, layers: Sequence[Layer]) -> dict[Store, Tensor]:
    """Checks the whole of `state` against the layers, and returns copies of its scales."""
    _check(state, state_of(layers))
    scales: dict[Store, list[Tensor]] = {}
    for number, layer in enumerate(layers):
        for name in _scales_of(layer):
            entry = f"{name}.scale" if state["version"] == ALIKE else f"{number}.{name}.scale"
            found = (state[entry][number] if state["version"] == ALIKE else state[entry]).detach().cpu()
            if (bad := ~found.isfinite() | (found < 0)).any():
                raise ValueError(f"state is damaged: {entry!r} holds {float(found[bad][0])} in layer {number}")
            scales.setdefault(layer.stores[name], []).append(found)
    return {store: torch.stack(each) for store, each in scales.items()}


def _format_of(layer: Layer) -> dict[str, Any]:
    entries: dict[str, Any] = {"kv_heads": layer.stores["key"].heads}
    for name, store in layer.stores.items():
        entries[f"{name}.head_dim"] = store.features
        entries[f"{name}.format"] = store.quantization and store.quantization.format
        if store.quantization is not None:
            entries[f"{name}.per"], entries[f"{name}.groups"] = store.quantization.per, store.quantization.groups
        if store.calibration is not None:
            entries[f"{name}.scale"] = None  # keeps its place in the order
    return entries


def _scales_of(layer: Layer) -> dict[str, Tensor]:
    return {name: each.calibration[layer.place] for name, each in layer.stores.items() if each.calibration is not None}


def _check(state: Any, expected: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise ValueError(f"state must be the dictionary that state_dict() returned, not {type(state).__name__}")
    if "version" not in state:
        raise ValueError(f"state has no 'version', so it is not a PagedKVCache's: its keys start {list(state)[:4]}")
    if not any(_same(state["version"], version) for version in VERSIONS):
        raise ValueError(f"state has version {state['version']!r}, and this release of attn reads versions 1 and 2")
    if state["version"] != expected["version"]:
        its, ours = ("agree", "differ") if state["version"] == ALIKE else ("differ", "agree")
        raise ValueError(
            f"state is for another cache: by its 'version', {state['version']}, its layers {its} in heads and formats, "
            f"and this one's {ours}"
        )
    for entry, own in expected.items():
        if entry not in state:
            raise ValueError(f"state is incomplete: it has no {entry!r}")
        if isinstance(own, Tensor):
            _check_shape(entry, state[entry], own)
        elif not _same(state[entry], own):
            raise ValueError(f"state is for another cache: its {entry!r} is {state[entry]!r}, and this one's {own!r}")
    if unknown := [entry for entry in state if entry not in expected]:
        raise ValueError(f"state has entries that this cache does not: {unknown}")


def _same(given: Any, own: Any) -> bool:
    return type(given) is type(own) and given == own


def _check_shape(entry: str, scales: Any, own: Tensor) -> None:
    if not isinstance(scales, Tensor) or scales.dtype is not own.dtype or scales.shape != own.shape:
        found = f"{scales.dtype} {list(scales.shape)}" if isinstance(scales, Tensor) else type(scales).__name__
        raise ValueError(f"state is damaged: {entry!r} must be {own.dtype} {list(own.shape)}, not {found}")
