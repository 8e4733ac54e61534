"""What happens when a model is loaded with "attn". transformers lets any model accept any registered name."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel
from transformers.utils.generic import is_flash_attention_requested


def check_models_at_load() -> None:
    resolve = PreTrainedModel.get_correct_attn_implementation
    if resolve.__module__ != __name__:
        PreTrainedModel.get_correct_attn_implementation = _checking(resolve)  # type: ignore[method-assign]


def _checking(resolve: Callable[..., str]) -> Callable[..., str]:
    def get_correct_attn_implementation(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = resolve(model, *args, **kwargs)
        if name != "attn" or not type(model).__module__.startswith(("transformers.", "transformers_modules.")):
            return name  # a user's own class may inherit its layers from anywhere
        names = vars(sys.modules[type(model).__module__])
        tables = [table for each, table in names.items() if each.endswith("ATTENTION_CLASSES")]
        if model._can_set_attn_implementation() and all("attn" in table for table in tables):
            _pack_vision_windows(names)
            return name
        warnings.warn(f"{type(model).__name__} has its own attention code, so it runs that and not attn", stacklevel=2)
        return "eager"

    return get_correct_attn_implementation


def _pack_vision_windows(names: dict[str, Any]) -> None:
    """Towers like Qwen2.5-VL's make a call for each window, unless they believe that they run on FlashAttention."""
    # The first name marks such a tower, and the second keeps the text's lengths from clashing with its own.
    if {"get_max_seqlen", "accepts_precomputed_kwargs", "is_flash_attention_requested"} <= names.keys():
        names["is_flash_attention_requested"] = _takes_cu_seqlens


def _takes_cu_seqlens(config: Any = None, *args: Any, **kwargs: Any) -> bool:
    is_our_tower = "Vision" in type(config).__name__ and config._attn_implementation == "attn"
    return is_our_tower or is_flash_attention_requested(config, *args, **kwargs)
