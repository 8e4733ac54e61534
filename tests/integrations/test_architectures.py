"""What transformers' rarer models and features ask of attention."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attn
from tests.integrations import sweep
from tests.integrations.tiny_models import assert_same, batch, tiny, transformers, using


class Largest(TorchDispatchMode):
    """The most elements that any tensor's memory held."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        for each in tree_leaves(results):
            if isinstance(each, torch.Tensor):
                self.elements = max(self.elements, each.untyped_storage().nbytes() // each.itemsize)
        return results


@pytest.mark.parametrize(
    "kind", ["t5", "clip", "llama4_text", "deepseek_v32", "minimax_m3_vl_text", "kimi_k25_vision", "bridgetower"]
)
def test_the_sweep_finds_a_model_right(kind):
    assert sweep.verdict(kind)[0] == "runs on attn"


def test_a_model_that_keeps_output_attentions_to_itself():
    assert sweep.verdict("falcon")[0] in ("runs on attn", "says so at load")  # older releases give it its own code


def test_a_model_whose_neighbours_can_use_attn_says_that_it_cannot():
    config = transformers.Gemma4AudioConfig(num_hidden_layers=1)
    with torch.device("meta"), pytest.warns(UserWarning, match="Gemma4AudioModel has its own attention code"):
        transformers.AutoModel.from_config(config, attn_implementation="attn")


def test_the_sweep_notices_a_lost_mask(monkeypatch):
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "attn", lambda **_: None)
    assert sweep.verdict("bert")[0] == "wrong"


@pytest.mark.parametrize("kind", ["left", "packed"])
def test_attention_weights_and_their_gradients(kind):
    model, inputs = tiny("gemma2"), batch(kind)
    real = inputs.get("attention_mask", inputs["input_ids"]).bool()

    def weights():
        found = torch.stack(model(**inputs, output_attentions=True, use_cache=False).attentions, 1).movedim(3, 1)[real]
        return {"logits": found, "dq": torch.autograd.grad(found.square().sum(), model.model.embed_tokens.weight)[0]}

    with using(model, "eager"):
        expected = weights()
    assert_same(weights(), expected)


def gemma3_with_images(length):
    options = sweep.shrunk(transformers.Gemma3Config().to_dict()) | {"mm_tokens_per_image": 4}
    options["vision_config"] |= {"image_size": 16, "patch_size": 4}
    model = sweep.build("gemma3", options, "attn")
    tokens = torch.randint(3, 20, (2, length))
    tokens[0, 5:9] = tokens[1, length - 6 : length - 2] = model.config.image_token_index
    images = {
        "pixel_values": torch.randn(2, 3, 16, 16),
        "token_type_ids": (tokens == model.config.image_token_index).long(),
    }
    return model, {
        "input_ids": tokens,
        "attention_mask": (torch.arange(length) >= torch.tensor([[3], [0]])).long(),
        **images,
    }


@torch.no_grad()
def test_a_compiled_model_selects_keys_and_returns_weights():
    torch.compiler.reset()
    options = sweep.shrunk(transformers.DeepseekV32Config(first_k_dense_replace=2).to_dict()) | {"num_hidden_layers": 1}
    options |= {name: value[:1] for name, value in options.items() if name.endswith("layer_types")}
    model, tokens = sweep.build("deepseek_v32", options, "attn"), batch("plain")["input_ids"]
    runs = model, torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(*(run(tokens, output_attentions=True, use_cache=False).attentions for run in runs))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_image_spans(cache):
    model, inputs = gemma3_with_images(70)
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    with using(model, "eager"):
        expected = torch.stack(model.generate(**inputs, **options).logits)
    found = torch.stack(model.generate(**inputs, **options, cache_implementation=cache).logits)
    assert_same({"logits": found}, {"logits": expected})


def test_image_spans_make_no_tensor_of_all_the_scores(monkeypatch):
    monkeypatch.setattr(attn.bias._bitmaps, "STRIP", 16)
    monkeypatch.setattr(attn.bias._bitmaps, "WHOLE", 16)
    model, inputs = gemma3_with_images(1024)
    with torch.no_grad(), Largest() as largest:
        model(**inputs, logits_to_keep=1)
    assert largest.elements < 1024 * 1024 // 2


@pytest.mark.parametrize("by", ["indices", "block_indices"])
def test_a_selection_beside_a_padded_mask(by):
    """As older releases pass it. Indices count from the row's first slot, and a repeat counts once."""
    model, real = tiny("llama"), batch("left")["attention_mask"]
    mask = transformers.masking_utils.create_causal_mask(model.config, torch.empty(3, 13, 1), real, None)
    (query, key, value), size = torch.randn(3, 3, 2, 13, 8), 1 if by == "indices" else 4
    chosen = torch.stack([torch.arange(13).expand(3, 13), *torch.randint(13, (4, 3, 13))], -1) // size
    seen = (chosen[..., None] == torch.arange(13) // size).any(2).tril() & real.bool()[:, None]
    layer = torch.nn.Module()
    layer.indexer = transformers.PreTrainedConfig(block_size=size)
    out, _ = transformers.AttentionInterface()["attn"](layer, query, key, value, mask, **{by: chosen})
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, seen[:, None])
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_selected_keys_reach_the_kernel_as_lists(monkeypatch):
    _, model, inputs = sweep.eager_reference("deepseek_v32")
    if not hasattr(transformers.masking_utils, "build_selection_mask"):
        pytest.skip("this release's indexer reads a dense mask")
    model.set_attn_implementation("attn")
    monkeypatch.setattr(transformers.masking_utils, "build_selection_mask", None)
    with attn.count_backends() as counts:
        model(**inputs)
    assert counts.total() == 2


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_continuous_batching(name):
    model, prompts = tiny(name), [[5, 6, 7], list(range(1, 20)), [9] * 8]
    greedy = {"max_new_tokens": 5, "do_sample": False}
    with using(model, "eager"):
        expected = [model.generate(torch.tensor([prompt]), **greedy)[0, -5:].tolist() for prompt in prompts]
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16)  # which splits a prompt
    generation = transformers.GenerationConfig(**greedy, eos_token_id=-1)
    with attn.count_backends() as counts:
        results = model.generate_batch(prompts, generation, continuous_batching_config=batching, progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == expected and counts
    assert model.config._attn_implementation == "attn"
