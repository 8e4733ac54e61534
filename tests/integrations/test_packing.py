"""Packed documents give what each gives alone, wherever transformers' FlashAttention path keeps them apart."""

import itertools
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from attn.integrations.transformers import _attention
from tests.integrations.tiny_models import (
    CONFIGS,
    VOCABULARY,
    batch,
    check_against_eager,
    is_linear,
    masks_seen,
    tiny,
    transformers,
    using,
)

ONE_ROW, TWO_ROWS = [[7, 1, 5]], [[7, 1, 5], [4, 9]]
attend = transformers.AttentionInterface()["attn"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def cumulative(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def packed(rows, by, first_position=0):
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows]) + first_position
    inputs = {"input_ids": torch.randint(1, VOCABULARY, positions.shape), "position_ids": positions}
    starts = cumulative(itertools.chain(*rows))
    return inputs | {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts} if by == "lengths" else inputs


def alone(model, inputs, rows):
    lengths = list(itertools.chain(*rows))
    documents = zip(
        *(inputs[name].view(1, -1).split(lengths, 1) for name in ("input_ids", "position_ids")), strict=True
    )
    with using(model, "eager"):
        logits = torch.cat([model(tokens, position_ids=positions).logits for tokens, positions in documents], 1)
    return logits.view(*inputs["input_ids"].shape, -1)


def cache_for(model, kind):
    if kind == "static":
        return {"past_key_values": transformers.StaticCache(config=model.config, max_cache_len=20)}
    return (
        {"past_key_values": transformers.DynamicCache(config=model.config)}
        if kind == "dynamic"
        else {"use_cache": False}
    )


def assert_logits(result, expected):
    assert_close(result, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("ones", [False, True])
@pytest.mark.parametrize("cache", ["none", "dynamic", "static"])
@pytest.mark.parametrize(("by", "rows"), [("positions", ONE_ROW), ("lengths", ONE_ROW), ("lengths", TWO_ROWS)], ids=str)
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2"])
@torch.no_grad()
def test_a_decoders_documents_stay_apart(name, by, rows, cache, ones):
    model, inputs = tiny(name), packed(rows, by, first_position=2)
    mask = torch.ones_like(inputs["input_ids"]) if ones else None
    with masks_seen() as masks:
        logits = model(**inputs, **cache_for(model, cache), attention_mask=mask).logits
    assert_logits(logits, alone(model, inputs, rows))
    assert len(masks) == 2 and all(map(is_linear, masks))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("name", "by", "rows"),
    [("gemma2", "positions", ONE_ROW), ("gemma2", "lengths", TWO_ROWS), ("modernbert", "lengths", TWO_ROWS)],
    ids=str,
)
def test_gradients_under_a_mask_of_ones(name, by, rows, compiled):
    model, inputs = tiny(name), packed(rows, by)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    with masks_seen() as masks:
        logits = run(**inputs, attention_mask=torch.ones_like(inputs["input_ids"])).logits
    assert all(mask.keep is None and mask.bias is None for mask in masks)
    results = [
        (each, *torch.autograd.grad(each.square().mean(), list(model.parameters())))
        for each in (logits, alone(model, inputs, rows))
    ]
    assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("ones", [False, True])
@pytest.mark.parametrize(("by", "rows"), [("positions", ONE_ROW), ("lengths", ONE_ROW), ("lengths", TWO_ROWS)], ids=str)
def test_an_encoders_documents_stay_apart(by, rows, ones):
    model, inputs = tiny("bert"), packed(rows, by)
    mask = torch.ones_like(inputs["input_ids"]) if ones else None
    assert_logits(model(**inputs, attention_mask=mask).logits, alone(model, inputs, rows))


@pytest.mark.parametrize(("by", "rows"), [("positions", ONE_ROW), ("lengths", TWO_ROWS)], ids=str)
def test_documents_stay_apart_under_a_mask_that_is_evaluated(by, rows):
    model, inputs = tiny("llama"), packed(rows, by)
    arguments = model.config, torch.empty(len(rows), 13, 1), None, None
    mask = transformers.masking_utils.create_causal_mask(*arguments, and_mask_function=lambda b, h, i, j: j >= 0)
    assert_logits(model(**inputs, attention_mask=mask.to("cpu").contiguous()).logits, alone(model, inputs, rows))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("by", "rows"), [("positions", ONE_ROW), ("lengths", ONE_ROW), ("lengths", [[7, 1, 5], [9, 4]])], ids=str
)
@torch.no_grad()
def test_the_first_document_continues_what_is_cached(by, rows, cache):
    model, inputs, seen = tiny("gemma2"), packed(rows, by), 6
    past = cache_for(model, cache)
    model(inputs["input_ids"][:, :seen], **past)
    rest = {name: tensor[:, seen:] if tensor.ndim == 2 else tensor for name, tensor in inputs.items()}
    if by == "lengths":
        rest["cu_seq_lens_q"] = cumulative(n for first, *others in rows for n in (first - seen, *others))
    assert_logits(model(**rest, **past).logits, alone(model, inputs, rows)[:, seen:])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("rows", [1, 2])
@torch.no_grad()
def test_a_step_of_decoding_ignores_the_prompts_lengths(rows, cache):
    model, inputs = tiny("gemma2"), packed([[13]] * rows, "lengths")
    tokens, past, starts = inputs["input_ids"], cache_for(model, cache), cumulative([12] * rows)
    for part in (tokens[:, :-1], tokens[:, -1:]):
        logits = model(part, cu_seq_lens_q=starts, cu_seq_lens_k=starts, **past).logits
    assert_logits(logits, alone(model, inputs, [[13]] * rows)[:, -1:])


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["none", "static"])
@pytest.mark.parametrize(("by", "rows"), [("positions", ONE_ROW), ("lengths", TWO_ROWS)], ids=str)
@torch.no_grad()
def test_documents_stay_apart_on_a_gpu(by, rows, cache):
    model = tiny("gemma2", "cuda", head_dim=64, initializer_range=0.1).half()
    inputs = {name: tensor.cuda() for name, tensor in packed(rows, by).items()}
    mask = torch.ones_like(inputs["input_ids"])
    logits = model(**inputs, **cache_for(model, cache), attention_mask=mask).logits
    assert_close(logits, alone(model, inputs, rows), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("name", ["gemma2", "modernbert"])
@pytest.mark.parametrize("last", [11, 13])
def test_lengths_in_a_row_that_ends_in_padding(name, last):
    model, inputs = tiny(name), packed([[7, 4, 2]], "lengths")
    inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = torch.tensor([0, 7, last])
    logits = model(**inputs, attention_mask=(torch.arange(13) < 11)[None]).logits
    assert_logits(logits[:, :11], alone(model, inputs, [[7, 4, 2]])[:, :11])


@pytest.mark.parametrize("kind", ["left", "right"])
def test_the_lengths_of_the_unpadded_batch_change_nothing(kind):
    inputs = batch(kind)
    starts = cumulative(inputs["attention_mask"].sum(1).tolist())
    assert check_against_eager(tiny("gemma2"), inputs | {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("positions", "real"),
    [([0, 1, 2, 7, 8, 9], 6), ([0, 1, 1, 1, 2, 3], 6), ([0, 1, 2, 3, 2, 3], 6), ([0, 1, 2, 0, 1, 0], 5)],
    ids=["gap", "shared", "branch", "padding"],
)
@torch.no_grad()
def test_other_positions_are_not_packing(positions, real, compiled):
    model = tiny("llama", num_hidden_layers=1)
    inputs = {"position_ids": torch.tensor([positions]), "attention_mask": (torch.arange(6) < real)[None]}
    inputs["input_ids"] = torch.randint(VOCABULARY, (1, 6))
    with using(model, "eager"):
        expected = model(**inputs).logits
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    assert_logits(run(**inputs).logits, expected)


def test_a_users_4d_mask_outranks_positions():
    inputs = packed(ONE_ROW, "positions") | {"attention_mask": torch.zeros(1, 1, 13, 13)}
    assert check_against_eager(tiny("llama"), inputs)


@pytest.mark.parametrize("shape", [(3, 1, 9), (1, 9, 2), (9, 2)])
def test_coordinates_are_not_positions(shape):
    query, key, value = torch.randn(3, 1, 2, 9, 8)
    out, _ = attend(None, query, key, value, None, position_ids=torch.zeros(shape, dtype=torch.int64))
    assert_close(out, attend(None, query, key, value, None)[0])


@pytest.mark.parametrize("lengths", [[3, 4], [9, 30]])
def test_a_vision_tower_ignores_the_lengths_of_the_text(lengths):
    config = transformers.CLIPVisionConfig(**CONFIGS["bloom"] | {"image_size": 8, "patch_size": 2})
    del config.vocab_size
    tower, images = transformers.AutoModel.from_config(config, attn_implementation="attn"), torch.randn(2, 3, 8, 8)
    starts = cumulative(lengths)
    assert_logits(tower(images, cu_seq_lens_q=starts, cu_seq_lens_k=starts)[0], tower(images)[0])


def test_cross_attention_follows_both_lengths():
    query, (key, value) = torch.randn(1, 2, 5, 8), torch.randn(2, 1, 2, 9, 8)
    out, _ = attend(None, query, key, value, None, cu_seq_lens_q=cumulative([2, 3]), cu_seq_lens_k=cumulative([6, 3]))
    parts = zip(query.split([2, 3], 2), key.split([6, 3], 2), value.split([6, 3], 2), strict=True)
    assert_close(out, torch.cat([attend(None, *part, None)[0] for part in parts], 1))
    with pytest.raises(ValueError, match=r"cu_seq_lens_k must both be .* \[3\] and \[2\]"):
        attend(None, query, key, value, None, cu_seq_lens_q=cumulative([2, 3]), cu_seq_lens_k=cumulative([9]))


@torch.inference_mode()
def test_a_mask_that_is_used_again_follows_new_positions():
    model, inputs = tiny("llama"), packed(ONE_ROW, "positions")
    mask = transformers.masking_utils.create_causal_mask(model.config, torch.empty(1, 13, 1), None, None)
    model(**inputs, attention_mask=mask)
    inputs["position_ids"].copy_(packed([[3, 10]], "positions")["position_ids"])
    assert_logits(model(**inputs, attention_mask=mask).logits, alone(model, inputs, [[3, 10]]))


@pytest.mark.parametrize(("kind", "rows", "waits"), [("plain", 1, 0), ("left", 3, 1)])
@torch.no_grad()
def test_a_step_of_decoding_chooses_its_mask_once_and_waits_no_more_than_sdpa(kind, rows, waits):
    model, inputs = tiny("llama", num_hidden_layers=3), batch(kind)
    tokens, past = inputs["input_ids"][:rows], cache_for(model, "dynamic")
    mask, copies = inputs.get("attention_mask"), []
    model(tokens[:, :-1], attention_mask=None if mask is None else mask[:, :-1], **past)
    with (
        mock.patch.object(_attention, "memory_efficient_attention", lambda query, *_, **__: query),
        mock.patch.object(_attention, "_choose", wraps=_attention._choose) as choose,
        mock.patch.object(torch.Tensor, "cpu", lambda tensor: copies.append(tensor) or tensor),
        torch.profiler.profile() as profile,
    ):
        model(tokens[:, -1:], attention_mask=mask, **past)
    reads = sum(event.name == "aten::_local_scalar_dense" for event in profile.events())
    assert (choose.call_count, len(copies) + reads) == (1, waits)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_keeps_documents_apart(strict):
    model, example, inputs = tiny("gemma2"), packed([[13]], "positions"), packed(ONE_ROW, "positions")
    others = {"attention_mask": torch.ones(1, 13, dtype=torch.int64), "use_cache": False}
    program = torch.export.export(model, (), example | others, strict=strict).module()
    assert_logits(program(**inputs, **others).logits, alone(model, inputs, ONE_ROW))
