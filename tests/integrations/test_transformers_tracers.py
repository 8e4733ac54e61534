"""A traced model serves other padding and packing than its example's, and no tracer is asked for a value."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tests.integrations.test_architectures import gemma3_with_images
from tests.integrations.tiny_models import batch, tiny, transformers, using

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")

TRACERS = {
    "make_fx": lambda function, example: make_fx(function)(example),
    "pre_dispatch": lambda function, example: make_fx(function, pre_dispatch=True)(example),
    "jit.trace": lambda function, example: torch.jit.trace(function, example, check_trace=False),
    "vmap": lambda function, example: lambda given: torch.vmap(function)(torch.stack([example, given]))[1],
}
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def logits_by(name, model, **inputs):
    model.requires_grad_(False)
    return lambda given: model(**{"use_cache": False, name: given} | inputs).logits


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize(("name", "rows"), [("gemma2", slice(3)), ("llama", slice(1, 2)), ("llama4_text", slice(3))])
def test_other_padding(name, rows, tracer):
    model, (tokens, real) = tiny(name), (each[rows] for each in batch("holes").values())
    run = logits_by("attention_mask", model, input_ids=tokens)
    with using(model, "eager"):
        expected = run(real)
    assert_close(TRACERS[tracer](run, torch.ones_like(real))(real)[real == 1], expected[real == 1], **TOLERANCE)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("weights", [False, True])
def test_other_packing(weights, tracer):
    tokens, positions = (each[:1] for each in batch("packed").values())
    # With no cache, transformers itself reads the positions.
    run = logits_by("position_ids", tiny("llama"), input_ids=tokens, output_attentions=weights, use_cache=True)
    assert_close(TRACERS[tracer](run, torch.arange(tokens.shape[1])[None])(positions), run(positions), **TOLERANCE)


@pytest.mark.parametrize("tracer", ["make_fx", "jit.trace"])
def test_other_image_spans(tracer):
    model, inputs = gemma3_with_images(20)
    spans = inputs.pop("token_type_ids")
    if tracer == "make_fx":
        del inputs["pixel_values"]  # the model reads on the host whether they fit
    run = logits_by("token_type_ids", model, **inputs)
    with using(model, "eager"):
        expected = run(spans)
    assert_close(TRACERS[tracer](run, spans.flip(0))(spans)[:, 3:], expected[:, 3:], **TOLERANCE)


def test_jit_trace_refuses_a_function_that_needs_vmap():
    config = tiny("llama").config

    def build(x):
        masking = {"and_mask_function": lambda b, h, i, j: i.sum() == j}
        return transformers.masking_utils.create_causal_mask(config, x, None, None, **masking).dense

    with pytest.raises(NotImplementedError, match="needs vmap"):
        torch.jit.trace(build, torch.zeros(1, 5, 1))


@pytest.mark.parametrize("kind", ["left", "packed"])
@pytest.mark.parametrize("name", ["llama", "llama4_text"])
def test_the_meta_device(name, kind):
    inputs = {key: each[:1] for key, each in batch(kind, "meta").items()}
    assert tiny(name, "meta")(**inputs).logits.shape[:2] == inputs["input_ids"].shape
