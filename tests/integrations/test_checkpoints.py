"""Real weights in float32, against transformers' eager attention."""

import pytest
import torch

from tests.integrations.tiny_models import (
    assert_same,
    batch,
    check_against_eager,
    check_generation,
    is_linear,
    masks_seen,
    transformers,
    using,
)

pytestmark = pytest.mark.download


def pretrained(maker, name):
    try:
        return maker.from_pretrained(name, attn_implementation="attn", dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")


def padded(side):
    inputs = batch(side)
    return inputs | {"input_ids": inputs["input_ids"] * 37 + 1000}


@torch.no_grad()
def check_logits(model, inputs):
    real = inputs["attention_mask"].bool()
    with using(model, "eager"):
        expected = model(**inputs).logits[real]
    with masks_seen() as masks:
        assert_same({"logits": model(**inputs).logits[real]}, {"logits": expected}, tolerance=1e-5)
    assert len(masks) == model.config.num_hidden_layers and all(map(is_linear, masks))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_logits_and_greedy_tokens_on_a_left_padded_batch(name):
    model = pretrained(transformers.AutoModelForCausalLM, name)
    check_logits(model, padded("left"))
    for cache in ("dynamic", "static"):
        assert check_generation(model, padded("left"), tokens=6, cache_implementation=cache, pad_token_id=0)


@pytest.mark.parametrize("with_lengths", [False, True])
@torch.no_grad()
def test_the_flattening_collators_documents_stay_apart(with_lengths):
    model = pretrained(transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct")
    documents = padded("plain")["input_ids"]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_lengths)
    logits = model(**collate([{"input_ids": each} for each in documents.tolist()])).logits
    with using(model, "eager"):
        assert_same({"logits": logits[0]}, {"logits": model(documents).logits.flatten(0, 1)}, tolerance=1e-5)


def test_bert_on_a_padded_batch():
    check_logits(pretrained(transformers.AutoModelForMaskedLM, "google-bert/bert-base-uncased"), padded("right"))


def test_t5_with_gradients_for_its_position_bias():
    model, inputs = pretrained(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"), padded("right")
    masks = check_against_eager(model, inputs | {"decoder_input_ids": inputs["input_ids"][:, :7]})
    assert len(masks) == 18
    assert model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.grad.any()
    assert check_generation(model, inputs, tokens=4)
