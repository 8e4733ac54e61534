"""Continuous batching: one packed call, on the keys that transformers gathers from its pages."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager

from attn.bias import SequenceMask


def allow_continuous_batching() -> None:
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
    if switch.__module__ != __name__:
        ContinuousBatchingManager.switch_to_cb_friendly_attn = _keeping_attn(switch)


def _keeping_attn(switch: Callable[..., None]) -> Callable[..., None]:
    def switch_to_cb_friendly_attn(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != "attn":
            switch(manager, model, *args, **kwargs)

    return switch_to_cb_friendly_attn


def requests_of(
    module: Any, key: Tensor, value: Tensor, cu_seq_lens_q: Any, cu_seq_lens_k: Any, window: Any, step: dict[str, Any]
) -> tuple[Tensor, Tensor, SequenceMask]:
    """K and V as [1, Mk, H, K], and the mask. `step` is the rest of what the layer was given."""
    window = window or getattr(module, "sliding_window", None)
    if "cache" in step:  # older releases leave the cache to the attention function
        key, value = step["cache"].update(key, value, module.layer_idx, step["read_index"], step["write_index"])
        key, value = key[None], value[None]
        if isinstance(cu_seq_lens_k, dict):
            cu_seq_lens_k = cu_seq_lens_k["sliding_attention" if window else "full_attention"]
    else:
        key, value = key.transpose(1, 2), value.transpose(1, 2)
    bounds = {f"max_seqlen_{side}": step.get(f"max_length_{side}") for side in "qk"}
    left = window - 1 if window else None
    mask = SequenceMask(cu_seqlens_q=cu_seq_lens_q, cu_seqlens_k=cu_seq_lens_k, causal=True, window_left=left, **bounds)
    return key, value, mask
