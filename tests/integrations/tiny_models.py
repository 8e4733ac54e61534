"""Small transformers models with random weights, batches for them, and the comparison with eager attention."""

import contextlib
from unittest import mock

import pytest
import torch

from attn.integrations.transformers import register
from attn.ops import Call
from attn.ops.preparing import Prepared

transformers = pytest.importorskip("transformers")
register()

VOCABULARY, LENGTH, WINDOW = 50, 13, 5
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,  # scores far from uniform, so that a wrong mask shows
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_GROUPED = {**_SIZES, "num_key_value_heads": 2, "head_dim": 16}
_MIXED = {**_GROUPED, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": _GROUPED,
    "gpt2": {**_SIZES, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "gemma2": {**_MIXED, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 4},
    "gemma3_text": {**_MIXED, "query_pre_attn_scalar": 4},
    "gpt_oss": {**_MIXED, "num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"},
    "modernbert": {**_SIZES, "local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "llama4_text": {**_GROUPED, "attention_chunk_size": 4, "intermediate_size_mlp": 32, "moe_layers": []},
    "bert": _SIZES,
    "bloom": _SIZES,
}


def tiny(name, device="cpu", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | changes)
    maker = transformers.AutoModelForMaskedLM if "bert" in name else transformers.AutoModelForCausalLM
    return maker.from_config(config, attn_implementation="attn").to(device).eval()


def batch(kind, device="cpu", length=LENGTH):
    inputs = {"input_ids": torch.randint(1, VOCABULARY, (3, length), generator=torch.Generator().manual_seed(1))}
    columns, padding = torch.arange(length), torch.tensor([[0], [4], [length - 2]])
    masks = {
        "ones": columns >= padding * 0,
        "left": columns >= padding,
        "right": columns < length - padding,
        "holes": (columns >= padding) | (columns == 1),
    }
    if kind in masks:
        inputs["attention_mask"] = masks[kind].long()
    elif kind == "packed":
        inputs["position_ids"] = torch.stack([columns % 7, columns, (columns + 2) % 4])
    else:
        assert kind == "plain"
    return {name: tensor.to(device) for name, tensor in inputs.items()}


@contextlib.contextmanager
def using(model, implementation):
    """Sets every config in the model: T5's two stacks have their own."""
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    for config in configs:
        config._attn_implementation = implementation
    yield model
    for config in configs:
        config._attn_implementation = "attn"


@contextlib.contextmanager
def fields_seen(field, direction):
    """That field of the `Call` of every pass in that direction that is launched in the block, repeated or not."""
    seen, run = [], Prepared.run

    def spy(prepared, call, *arguments):
        if any(each == direction for each, _ in prepared.launches):
            seen.append(getattr(Call._make(call), field))
        return run(prepared, call, *arguments)

    with mock.patch.object(Prepared, "run", spy):
        yield seen


def masks_seen():
    return fields_seen("mask", "forward")


def is_linear(mask):
    return mask.bias is None and (mask.keep is None or mask.keep.shape[-2] == 1)


def logits_and_gradients(model, inputs, run=None):
    """At real tokens only: eager attention gives a row that sees no key the mean of all values, and ours gives 0."""
    model.zero_grad()
    logits = (model if run is None else run)(**inputs, **({"use_cache": False} if model.can_generate() else {})).logits
    assert logits.isfinite().all()
    mask = inputs.get("attention_mask")
    if mask is not None and mask.ndim == 2 and not model.config.is_encoder_decoder:
        logits = logits[mask.bool()]
    logits.float().logsumexp(-1).sum().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"logits": logits.detach(), **gradients}


def assert_same(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys()
    floor = 1e-3 * max(tensor.norm() for name, tensor in theirs.items() if name != "logits" or len(theirs) == 1)
    for name, expected in theirs.items():
        error = (ours[name] - expected).norm() / (expected.norm() + floor)
        assert error < tolerance, f"{name} is off by {error:.1e}"


def check_against_eager(model, inputs, run=None, tolerance=1e-4):
    """Returns the masks that reached the backends."""
    with using(model, "eager"):
        expected = logits_and_gradients(model, inputs)
    with masks_seen() as masks:
        assert_same(logits_and_gradients(model, inputs, run), expected, tolerance)
    return masks


def check_generation(model, inputs, tokens=8, watch=masks_seen, **options):
    """Returns what `watch` saw."""
    options |= {"max_new_tokens": tokens, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    with using(model, "eager"):
        expected = model.generate(**inputs, **options | {"cache_implementation": None, "compile_config": None})
    with watch() as seen:
        result = model.generate(**inputs, **options)
    assert torch.equal(result.sequences, expected.sequences)
    assert_same({"logits": torch.stack(result.logits)}, {"logits": torch.stack(expected.logits)})
    return seen
