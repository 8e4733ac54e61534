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
from attn.integrations.transformers._weights import announce_wanted_weights, records_weights


def check_models_at_load() -> None:
    resolve = PreTrainedModel.get_correct_attn_implementation
    if resolve.__module__ != __name__:
        PreTrainedModel.get_correct_attn_implementation = _checking(resolve)  # type: ignore[method-assign]
        PreTrainedModel.post_init = _checking_layers(PreTrainedModel.post_init)  # type: ignore[method-assign]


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
            announce_wanted_weights(type(model))
            _check_layers(model)  # it has them already if its implementation is being changed
            return name
        _warn_of_own_code(model)
        return "eager"

    return get_correct_attn_implementation


def _checking_layers(finish: Callable[[PreTrainedModel], None]) -> Callable[[PreTrainedModel], None]:
    def post_init(model: PreTrainedModel) -> None:
        finish(model)
        if model.config._attn_implementation == "attn":
            _check_layers(model)

    return post_init


def _check_layers(model: PreTrainedModel) -> None:
    """A model may share its file with others that can use attn, as Gemma 4's audio encoder does."""
    classes = {type(layer) for layer in model.modules() if layer is not model}
    if any(issubclass(each, PreTrainedModel) for each in classes):
        return  # each of those answers for itself
    if any(each.__name__.endswith("Attention") for each in classes) and not any(map(_asks_for_attention, classes)):
        _warn_of_own_code(model)


def _asks_for_attention(layer: type) -> bool:
    methods = (
        inspect.unwrap(each) for base in layer.__mro__ for each in vars(base).values() if inspect.isfunction(each)
    )
    return any("ALL_ATTENTION_FUNCTIONS" in each.__code__.co_names for each in methods if inspect.isfunction(each))


def _warn_of_own_code(model: PreTrainedModel) -> None:
    warnings.warn(f"{type(model).__name__} has its own attention code, so it runs that and not attn", stacklevel=3)


def _pack_windows(names: dict[str, Any]) -> None:
    """Towers like Qwen2.5-VL's make a call for each window, unless they believe that they run on FlashAttention."""
    if "get_max_seqlen" in names and names.get("is_flash_attention_requested") is is_flash_attention_requested:
        names["is_flash_attention_requested"] = _takes_cu_seqlens
        for name, layer in names.items():
            if name.endswith("Attention") and "cu_seqlens" in inspect.signature(layer.forward).parameters:
                layer.forward = _without_the_texts_lengths(layer.forward)


def is_tower(config: Any) -> bool:
    """A vision or audio encoder's."""
    name = type(config).__name__
    return ("Vision" in name or "Encoder" in name or "Radio" in name) and not hasattr(config, "vocab_size")


def _takes_cu_seqlens(config: Any = None, *args: Any, **kwargs: Any) -> bool:
    is_ours = is_tower(config) and config._attn_implementation == "attn" and not records_weights()
    return is_ours or is_flash_attention_requested(config, *args, **kwargs)


def _without_the_texts_lengths(forward: Callable[..., Any]) -> Callable[..., Any]:
    """They would clash with the tower's own."""

    @functools.wraps(forward)
    def filtered(layer: Any, *args: Any, **options: Any) -> Any:
        if layer.config._attn_implementation == "attn":
            options = {
                name: each for name, each in options.items() if not name.startswith(("cu_seq_lens", "max_length"))
            }
        return forward(layer, *args, **options)

    return filtered
