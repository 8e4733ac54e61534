import copy

import pytest
import torch

from attn import dispatch
from attn.api import repeated
from attn.integrations.transformers import _attention, register
from tests.integrations.tiny_models import (
    CONFIGS,
    LENGTH,
    WINDOW,
    assert_same,
    batch,
    check_against_eager,
    check_generation,
    fields_seen,
    is_linear,
    logits_and_gradients,
    masks_seen,
    tiny,
    transformers,
    using,
)

DECODERS = ["llama", "gpt2", "gemma2", "gemma3_text", "gpt_oss"]
KINDS = ["plain", "ones", "left", "right", "holes", "packed"]


def assert_fast(masks, kind):
    assert len(masks) == 2 and all(map(is_linear, masks))
    assert all((mask.keep is not None) == (kind == "holes") for mask in masks)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [*DECODERS, "modernbert"])
def test_outputs_and_gradients_match_eager_with_no_dense_mask(name, kind):
    masks = check_against_eager(tiny(name), batch(kind))
    assert_fast(masks, kind)
    if name in ("gemma2", "gemma3_text", "gpt_oss"):
        assert masks[0].left == WINDOW - 1
    if (name, kind) == ("llama", "packed"):
        assert masks[0].q_starts.tolist() == [0, 7, 13, 26, 28, 32, 36, 39]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["plain", "left", "holes"])
@pytest.mark.parametrize("name", DECODERS)
def test_generation_matches_eager(name, kind, cache):
    masks = check_generation(tiny(name), batch(kind), tokens=4, cache_implementation=cache)
    assert len(masks) == 8 and all(map(is_linear, masks))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_grows_past_the_window(cache):
    assert check_generation(tiny("gemma2"), batch("left", length=6), cache_implementation=cache)
    assert check_generation(tiny("gemma2"), batch("plain", length=2), cache_implementation=cache)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prefill_chunk_size": 4, "cache_implementation": "static"}])
def test_other_ways_to_generate(options):
    assert check_generation(tiny("llama"), batch("left"), tokens=3, **options)


def test_a_layer_that_does_not_say_whether_it_is_causal_sees_every_key():
    config = transformers.AutoConfig.for_model("splinter", **CONFIGS["bloom"])
    model = transformers.AutoModel.from_config(config, attn_implementation="attn").eval()
    with using(model, "eager"):
        expected = model(**batch("plain")).last_hidden_state
    with masks_seen() as masks:
        assert_same({"logits": model(**batch("plain")).last_hidden_state}, {"logits": expected})
    assert len(masks) == 2


@pytest.mark.parametrize("kind", ["plain", "left"])
def test_an_unknown_mask_is_evaluated(kind):
    masks = check_against_eager(tiny("llama4_text"), batch(kind))
    assert masks[0].rule_blocks is not None and masks[0].bias is None


@pytest.mark.parametrize("overlay", ["and_mask_function", "or_mask_function"])
def test_an_overlay_is_never_dropped(overlay):
    model, scattered = tiny("llama"), torch.arange(LENGTH)[None] % 3
    function = transformers.masking_utils.packed_sequence_mask_function(scattered)

    def build():
        arguments = model.config, torch.empty(1, LENGTH, 1), None, None
        return transformers.masking_utils.create_causal_mask(*arguments, **{overlay: function})

    with using(model, "eager"):
        expected = build()
    with pytest.warns(UserWarning, match="build it in full"):
        assert torch.equal(build(), expected)


def test_a_users_4d_mask_is_used_as_it_is():
    model, inputs = tiny("llama"), batch("plain")
    keep = (torch.rand(3, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    additive = inputs | {"attention_mask": torch.where(keep, 0, -torch.inf)}
    assert check_against_eager(model, additive)
    assert_same(logits_and_gradients(model, inputs | {"attention_mask": keep}), logits_and_gradients(model, additive))
    with pytest.raises(ValueError, match=r"attention_mask must be bool .* not torch.int64"):
        model(**inputs | {"attention_mask": keep.long()})


@pytest.mark.parametrize("name", ["bloom", "deberta-v2", "gpt_neo"])
def test_a_model_with_its_own_attention_says_so_when_it_is_loaded(name):
    layers = {"attention_types": [[["global", "local"], 1]]} if name == "gpt_neo" else {}
    config = transformers.AutoConfig.for_model(name, **CONFIGS["bloom"], **layers)
    with pytest.warns(UserWarning, match="has its own attention code"):
        model = transformers.AutoModel.from_config(config, attn_implementation="attn")
    assert model.config._attn_implementation == "eager" and model(**batch("left"))[0].isfinite().all()


def test_a_model_that_computes_with_its_mask_gets_the_values():
    with pytest.warns(UserWarning, match="has its own attention code"):
        model = tiny("bloom")
    with pytest.warns(UserWarning, match="build it in full"):
        assert check_against_eager(model, batch("left")) == []  # which ends by setting "attn" on the config


def test_a_vision_towers_windows_are_one_call():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32, "num_heads": 2, "patch_size": 2}
    vision = sizes | {"depth": 2, "window_size": 8, "fullatt_block_indexes": [1], "initializer_range": 0.3}
    config = transformers.Qwen2_5_VLConfig(text_config=CONFIGS["llama"], vision_config=vision)
    torch.manual_seed(0)
    tower = transformers.AutoModel.from_config(config, attn_implementation="attn").visual
    images = torch.randn(8 * 6 + 4 * 4, 24), torch.tensor([[1, 8, 6], [1, 4, 4]])
    with using(tower, "eager"):
        expected = tower(*images).last_hidden_state
    with masks_seen() as masks:
        assert_same({"logits": tower(*images).last_hidden_state}, {"logits": expected})
    assert len(masks) == 2


@pytest.mark.parametrize("kind", ["left", "holes", "packed"])
def test_the_mask_survives_moves_and_sees_changes(kind):
    model, inputs = tiny("llama"), batch(kind)
    arguments = torch.empty(3, LENGTH, 1), inputs.get("attention_mask"), None, inputs.get("position_ids")
    with using(model, "eager"):
        expected = transformers.masking_utils.create_causal_mask(model.config, *arguments)
    mask = transformers.masking_utils.create_causal_mask(model.config, *arguments)
    moved = mask.to("meta").pattern
    assert (moved.documents.key_starts if kind == "packed" else moved.starts).is_meta
    mask = mask.contiguous().detach().to(torch.float64).to("cpu", torch.float32)
    with masks_seen() as masks:
        model(inputs["input_ids"], attention_mask=mask)
    assert all(map(is_linear, masks))

    with pytest.warns(UserWarning, match="build it in full"):
        assert torch.equal(mask.data, expected) and torch.equal(copy.deepcopy(mask), expected)
    mask[..., -1] = expected[..., -1] = 2.0
    assert torch.equal(*(model(inputs["input_ids"], attention_mask=each).logits for each in (mask, expected)))


@pytest.mark.parametrize("kind", ["left", "holes", "packed"])
def test_masks_stay_linear_when_the_host_may_not_wait(kind, monkeypatch):
    monkeypatch.setattr(transformers.utils.import_utils, "is_cuda_stream_capturing", lambda: True)
    masks = check_against_eager(tiny("gemma2"), batch(kind))
    assert all(map(is_linear, masks))
    assert len(masks[0].q_starts) == 3 * LENGTH + 1 if kind == "packed" else masks[0].keep is not None


def test_a_position_bias_over_packed_documents():
    model, inputs = tiny("llama"), batch("packed")
    arguments = torch.empty(3, LENGTH, 1), None, None, inputs["position_ids"]
    with using(model, "eager"):
        dense = transformers.masking_utils.create_causal_mask(model.config, *arguments)
    mask = transformers.masking_utils.create_causal_mask(model.config, *arguments)
    (query, key, value), bias = torch.randn(3, 3, 4, LENGTH, 8), torch.randn(1, 4, LENGTH, LENGTH)
    out, _ = transformers.AttentionInterface()["attn"](None, query, key, value, mask, scaling=1.0, position_bias=bias)
    torch.testing.assert_close(out.transpose(1, 2), (query @ key.mT + bias + dense).softmax(-1) @ value)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = tiny("gpt2").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    masks = check_against_eager(model, batch("left"))
    assert len(masks) == 4 and all(map(is_linear, masks))


def test_a_layer_called_with_no_mask_keeps_its_window_and_row_sinks():
    query, key, value = torch.randn(3, 2, 4, 9, 8)
    sinks, distance = torch.randn(2, 4, 9, 1), torch.arange(9)[:, None] - torch.arange(9)
    scores = (query @ key.mT).masked_fill((distance < 0) | (distance >= 3), -torch.inf)
    expected = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ value
    attend = transformers.AttentionInterface()["attn"]
    out, _ = attend(None, query, key, value, None, scaling=1.0, is_causal=True, sliding_window=3, sinks=sinks)
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_registering_twice_changes_nothing():
    before = transformers.masking_utils.and_masks
    register()
    assert transformers.masking_utils.and_masks is before


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return lambda model, **options: torch.compile(model, fullgraph=True, backend="aot_eager", **options)


@pytest.mark.parametrize(
    ("name", "kinds"), [("gpt_oss", ["left", "right", "holes"]), ("gemma2", ["packed", "plain"])], ids=str
)
def test_one_compiled_graph_chooses_the_same_masks_as_eager(compiled, name, kinds):
    model = tiny(name, experts_implementation="batched_mm") if name == "gpt_oss" else tiny(name)
    run = compiled(model)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for kind in kinds:
            inputs = {"position_ids": torch.arange(LENGTH).repeat(3, 1)} | batch(kind)
            masks = check_against_eager(model, inputs, run)
            assert_fast(masks, kind)
            assert masks[0].packed == (kind == "packed")


@pytest.mark.slow
def test_compiled_with_dynamic_lengths_checkpointing_dropout_and_autocast(compiled):
    model = tiny("llama", attention_dropout=0.5, num_hidden_layers=1).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    run = compiled(model, dynamic=True)
    # transformers' own layers set a global, which the compiler otherwise refuses inside a checkpoint.
    settings = {"error_on_recompile": True, "skip_fwd_side_effects_in_bwd_under_checkpoint": True}
    with torch.autocast("cpu"), torch._dynamo.config.patch(settings):
        for length in (LENGTH, 19):
            results = []
            for each in (run, model):
                torch.manual_seed(2)
                results.append(logits_and_gradients(model, batch("left", length=length), each))
            assert_same(*results, tolerance=0.02)


def test_a_compiled_decoding_step_takes_the_mask_from_generate(compiled):
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    with torch._dynamo.config.patch(error_on_recompile=True):
        masks = check_generation(tiny("llama"), batch("left"), 4, cache_implementation="static", compile_config=config)
    assert all(mask.keep is None and mask.bias is None for mask in masks)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["left", "packed"])
def test_bf16_training_on_a_gpu(compiled, kind):
    model = tiny("llama", "cuda", head_dim=128, initializer_range=0.1).bfloat16()
    inputs = batch(kind, "cuda", length=300)
    for run in (model, compiled(model)):
        assert_fast(check_against_eager(model, inputs, run, tolerance=0.05), kind)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_on_a_gpu(cache):
    """With a static cache, transformers compiles the decoding step and replays it as a CUDA graph."""
    model = tiny("llama", "cuda", num_hidden_layers=1)
    # Masks would keep their tables alive in the graph's memory pool, which Inductor forbids.
    assert check_generation(model, batch("left", "cuda"), watch=dispatch.recording, cache_implementation=cache)


@pytest.mark.parametrize(("asked", "compiled"), [(False, False), (True, False), (True, True)])
def test_a_model_that_asks_for_repeatable_gradients_gets_them(asked, compiled):
    model = tiny("modernbert", deterministic_flash_attn=asked)
    with fields_seen("deterministic", "backward") as seen:
        logits_and_gradients(model, batch("left"), torch.compile(model, backend="aot_eager") if compiled else None)
    assert seen == [asked or None] * 2


def test_repeatable_gradients_do_not_slow_inference(monkeypatch):
    monkeypatch.setattr(_attention, "memory_efficient_attention", None)
    monkeypatch.setattr(repeated, "memory_efficient_attention", None)
    with torch.no_grad(), masks_seen() as masks:
        tiny("modernbert", deterministic_flash_attn=True)(**batch("left"))
    assert len(masks) == 2
