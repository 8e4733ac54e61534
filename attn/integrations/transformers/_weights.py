"""Whether attention weights are wanted. Not every model hands `output_attentions` to its layers."""

import functools
from typing import Any

import torch
from transformers.utils.output_capturing import _active_collector

# These gather the weights by hand, so transformers does not know that they are wanted.
_GATHERING_BY_HAND = "FalconModel", "BridgeTowerModel"


def records_weights() -> bool:
    # The compiler cannot read a context variable, so transformers keeps a copy for it.
    collected = _active_collector.global_var if torch.compiler.is_dynamo_compiling() else _active_collector.get()
    return bool(collected) and "attentions" in collected


def announce_wanted_weights(model: Any) -> None:
    """`model` is a class."""
    if model.__name__ not in _GATHERING_BY_HAND or hasattr(forward := model.forward, "announces_weights"):
        return

    @functools.wraps(forward)
    def announcing(module: Any, *args: Any, **options: Any) -> Any:
        if not options.get("output_attentions"):
            return forward(module, *args, **options)
        token = _active_collector.set({"attentions": []})
        try:
            return forward(module, *args, **options)
        finally:
            _active_collector.reset(token)

    announcing.announces_weights = True  # type: ignore[attr-defined]
    model.forward = announcing
