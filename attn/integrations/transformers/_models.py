"""What happens when a model is loaded with "attn". transformers lets any model accept any registered name."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel
from transformers.utils.generic import is_flash_attention_requested

from attn.integrations.transformers._selection import keep_selections_sparse

Options = dict[str, Any]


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
            _pack_windows(names)
            keep_selections_sparse(names)
            if "FalconAttention" in names:
                _edit_options(names["FalconAttention"], _asking_for_weights)
            return name
        warnings.warn(f"{type(model).__name__} has its own attention code, so it runs that and not attn", stacklevel=2)
        return "eager"

    return get_correct_attn_implementation


def _pack_windows(names: dict[str, Any]) -> None:
    """Towers like Qwen2.5-VL's make a call for each window, unless they believe that they run on FlashAttention."""
    if {"get_max_seqlen", "is_flash_attention_requested"} <= names.keys():
        names["is_flash_attention_requested"] = _takes_cu_seqlens
        for name, layer in names.items():
            if name.endswith("Attention") and "cu_seqlens" in inspect.signature(layer.forward).parameters:
                _edit_options(layer, _without_the_texts_lengths)


def is_tower(config: Any) -> bool:
    """A vision or audio encoder's."""
    name = type(config).__name__
    return ("Vision" in name or "Encoder" in name or "Radio" in name) and not hasattr(config, "vocab_size")


def _takes_cu_seqlens(config: Any = None, *args: Any, **kwargs: Any) -> bool:
    is_ours = is_tower(config) and config._attn_implementation == "attn"
    return is_ours or is_flash_attention_requested(config, *args, **kwargs)


def _edit_options(layer: Any, edit: Callable[[Options], Options]) -> None:
    """Of each call of a class of layers that runs on attn."""
    forward = layer.forward
    if hasattr(forward, "attn_edit"):
        return

    @functools.wraps(forward)
    def edited(module: Any, *args: Any, **options: Any) -> Any:
        return forward(module, *args, **edit(options) if module.config._attn_implementation == "attn" else options)

    edited.attn_edit = edit  # type: ignore[attr-defined]
    layer.forward = edited


def _without_the_texts_lengths(options: Options) -> Options:
    """They would clash with the tower's own."""
    return {name: value for name, value in options.items() if not name.startswith(("cu_seq_lens_", "max_length_"))}


def _asking_for_weights(options: Options) -> Options:
    """Falcon keeps `output_attentions` to itself, and records no outputs."""
    return options | {"return_weights": options.get("output_attentions")}
