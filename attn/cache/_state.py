"""A cache's calibration as a dictionary. Files hold these, so a change of meaning needs a new version."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attn.cache._store import Store

VERSION = 1


def state_of(stores: Mapping[str, Store]) -> dict[str, Any]:
    state: dict[str, Any] = {"version": VERSION, "layers": len(stores["key"].layers), "kv_heads": stores["key"].heads}
    for name, store in stores.items():
        state[f"{name}.head_dim"] = store.features
        state[f"{name}.format"] = store.quantization and store.quantization.format
        if store.quantization is not None:
            state[f"{name}.per"], state[f"{name}.groups"] = store.quantization.per, store.quantization.groups
        if store.calibration is not None:
            state[f"{name}.scale"] = store.calibration.clone()
    return state


def calibrations_in(state: Any, stores: Mapping[str, Store]) -> dict[str, Tensor]:
    """Checks the whole of `state` against the stores, and returns copies of its scales."""
    if not isinstance(state, Mapping):
        raise ValueError(f"state must be the dictionary that state_dict() returned, not {type(state).__name__}")
    if "version" not in state:
        raise ValueError(f"state has no 'version', so it is not a PagedKVCache's: its keys start {list(state)[:4]}")
    if not _same(state["version"], VERSION):
        raise ValueError(f"state has version {state['version']!r}, and this release of attn reads version {VERSION}")
    expected, calibrations = state_of(stores), {}
    for entry, own in expected.items():
        if entry not in state:
            raise ValueError(f"state is incomplete: it has no {entry!r}")
        if isinstance(own, Tensor):
            calibrations[entry.removesuffix(".scale")] = _checked_scales(entry, state[entry], own)
        elif not _same(state[entry], own):
            raise ValueError(f"state is for another cache: its {entry!r} is {state[entry]!r}, and this one's {own!r}")
    if unknown := [entry for entry in state if entry not in expected]:
        raise ValueError(f"state has entries that this cache does not: {unknown}")
    return calibrations


def _same(given: Any, own: Any) -> bool:
    return type(given) is type(own) and given == own


def _checked_scales(entry: str, scales: Any, own: Tensor) -> Tensor:
    if not isinstance(scales, Tensor) or scales.dtype is not own.dtype or scales.shape != own.shape:
        found = f"{scales.dtype} {list(scales.shape)}" if isinstance(scales, Tensor) else type(scales).__name__
        raise ValueError(f"state is damaged: {entry!r} must be {own.dtype} {list(own.shape)}, not {found}")
    scales = scales.detach().to("cpu", copy=True)
    bad = ~torch.isfinite(scales) | (scales < 0)
    if bad.any():
        layer = int(bad.nonzero()[0, 0])
        raise ValueError(f"state is damaged: {entry!r} holds {float(scales[bad][0])} in layer {layer}")
    return scales
