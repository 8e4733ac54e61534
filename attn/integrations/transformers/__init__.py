"""Makes `attn_implementation="attn"` work in Hugging Face transformers.

transformers builds a mask once for each forward pass, and hands it to every layer:

    _rules      what the closures that describe a mask mean
    _documents  where packed documents lie
    _pattern    that meaning, the padding and the packing as tables of linear size
    _mask       the mask builder, and the stand-in tensor that carries a pattern to the layers
    _attention  what a layer calls
    _deferred   the same under a compiler, which cannot know how a batch is padded or packed

`_models` looks at a model when it is loaded. `_selection` is for those that select keys, `_weights` for
`output_attentions`, and `_batching` for continuous batching.
"""

import importlib.util

__all__ = ["register"]


def register() -> None:
    """Adds "attn" to transformers' attention implementations. Calling it again does nothing.

    It also wraps the mask factories of `transformers.masking_utils` to label what they return, checks each model as it
    is loaded, and lets continuous batching take "attn". Other implementations work as before.
    """
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError(
            "transformers is not installed: pip install 'attn[transformers]'", name="transformers"
        )
    from transformers import AttentionInterface, AttentionMaskInterface

    from attn.integrations.transformers import _attention, _batching, _mask, _models, _rules

    _rules.label_mask_functions()
    _batching.allow_continuous_batching()
    _models.check_models_at_load()
    AttentionInterface.register("attn", _attention.attend)
    AttentionMaskInterface.register("attn", _mask.build_mask)
