"""Layers with windows, and layers that differ."""

import copy
import dataclasses
import io
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attn
from attn.cache import OutOfPages, PagedKVCache, Quantization, Rope, Step, TreeAttnMetadata, tree_attention, write_kv
from tests.cache import plain
from tests.cache.plain import assert_near, lost, random, turned
from tests.cache.test_calibration import VERSION_1, assert_same, blank
from tests.harness.case import DEVICE

attention = attn.memory_efficient_attention
INT8, FP8 = Quantization("int8", per="layer"), Quantization("fp8_e4m3", per="head")


def hybrid(**options):
    sizes = {"layers": 2, "kv_heads": 1, "head_dim": 16, "page_size": 4}
    return PagedKVCache(**sizes | {"window_left": [5, None], "pages": [6, 32]} | options)


def rows(numbers, device="cpu"):
    return torch.tensor(list(numbers), dtype=torch.float32, device=device).view(1, -1, 1, 1).repeat(1, 1, 1, 16)


def extend(cache, new, **padding):
    step = cache.reserve({sequence: len(numbers) for sequence, numbers in new.items()}, **padding)
    tokens = rows([number for numbers in new.values() for number in numbers], cache.device)
    for layer in range(cache.layers):
        cache.append(layer, tokens, tokens, step)
    return step


def held(cache, layer, sequence):
    return cache.gather(layer, sequence)[1][:, 0, 0].round().tolist()


def band(queries, keys, window):
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return visible if window is None else visible.triu(keys - queries - window)


class Model:
    """Each layer has its own window, heads and head dim. The last is like MLA's."""

    windows, heads, dims = (5, None, 5, 2), (2, 1, 1, 1), (16, 32, 16, 32)

    def __init__(self, device):
        shapes = [(24, 4 + 2 * heads, dim) for heads, dim in zip(self.heads, self.dims, strict=True)]
        self.weights = [random(*shape, seed=n, device=device) / 10 for n, shape in enumerate(shapes)]
        self.rope = Rope.from_theta(16, device=device)

    def run(self, hidden, attend):
        for layer, (weight, heads) in enumerate(zip(self.weights, self.heads, strict=True)):
            query, key, value = torch.einsum("tf,fhd->thd", hidden, weight.to(hidden)).split([4, heads, heads], 1)
            hidden = hidden + attend(layer, query, key, None if layer == 3 else value)[..., :6].flatten(1)
        return hidden

    def whole(self, hidden):
        def attend(layer, query, key, value):
            query, key = (turned(each, range(len(hidden)), self.rope.frequencies) for each in (query, key))
            visible = band(len(hidden), len(hidden), self.windows[layer])
            return plain.attention(query, key, key if value is None else value, visible)

        return self.run(hidden.cpu().double(), attend)

    def streamed(self, hidden, cache, step):
        def attend(layer, query, key, value):
            query = cache.append(layer, key, value, step, query=query, rope=self.rope)
            return attention(query[None], *cache[layer], step[layer].mask)[0]

        return self.run(hidden, attend)

    def cache(self, **options):
        kinds = {"window_left": self.windows, "kv_heads": self.heads, "head_dim": self.dims}
        mla = {"values_in_keys": [False] * 3 + [True], "value_dim": [None] * 3 + [16]}
        return PagedKVCache(layers=4, page_size=4, pages=[9, 32, 9, 8], **kinds | mla | options)


@pytest.mark.parametrize(
    ("options", "padding", "tolerance"),
    [
        ({}, {}, 1e-4),
        ({}, {"pad_sequences": 3, "pad_tokens": 20}, 1e-4),
        ({"key_format": ["int8", None, None, "int8"], "value_format": [None, "int8", "int8", None]}, {}, 0.02),
    ],
    ids=["plain", "padded", "formats"],
)
def test_a_streamed_model_equals_plain_attention(options, padding, tolerance):
    """Each stream is longer than a windowed layer's pages, and the first chunks than its window."""
    model, texts = Model(DEVICE), random(2, 56, 24, device=DEVICE)
    cache, expected = model.cache(device=DEVICE, **options), [model.whole(text) for text in texts]
    sequences = cache.allocate(), cache.allocate()
    for counts in [(19, 0), (1, 13), (9, 11), *[(1, 1)] * 9, (0, 14), (11, 2), (7, 7)]:
        spans = [slice(cache.length(each), cache.length(each) + n) for each, n in zip(sequences, counts, strict=True)]
        step = cache.reserve(dict(zip(sequences, counts, strict=True)), **padding)
        hidden = torch.cat([texts[0, spans[0]], texts[1, spans[1]], texts[0, : len(step.positions) - sum(counts)]])
        out = model.streamed(hidden, cache, step)[: sum(counts)]
        assert_near(out, torch.cat([expected[0][spans[0]], expected[1][spans[1]]]), tolerance)
    assert [cache.length(each) for each in sequences] == [56, 56]


@given(st.data(), st.sampled_from([1, 3, 4]), st.sampled_from([0, 2, 4]), st.sampled_from([0, 3]))
def test_behaves_like_a_dictionary_of_lists(data, page_size, window, max_rollback):
    cache = hybrid(window_left=[window, None], pages=[12, 60], page_size=page_size, max_rollback=max_rollback)
    model, fresh = {cache.allocate(): []}, iter(range(10_000))
    for action in data.draw(st.lists(st.sampled_from(["extend"] * 3 + ["fork", "truncate", "free"]), min_size=12)):
        sequence = data.draw(st.sampled_from(sorted(model)))
        length = len(model[sequence]) - data.draw(st.integers(0, len(model[sequence])))
        gone = len(model[sequence]) - len(held(cache, 0, sequence))
        if action == "extend":
            batch = data.draw(st.lists(st.sampled_from(sorted(model)), unique=True, min_size=1))
            new = {each: [next(fresh) for _ in range(data.draw(st.integers(0, 6)))] for each in batch}
            free = [cache.free_pages_in(layer) for layer in range(2)]
            try:
                step = extend(cache, new)
            except OutOfPages as error:
                assert error.needed > error.free == free[error.layer] == cache.free_pages_in(error.layer)
                continue
            for each, numbers in model.items():
                assert len(held(cache, 0, each)) - len(new.get(each, [])) < window + max_rollback + page_size
                model[each] = numbers + new.get(each, [])
            ends = [(each, len(model[each]) - back) for each in new for back in reversed(range(len(new[each])))]
            seen = [model[each][max(end - 1 - window, 0) : end] for each, end in ends]
            means = attention(rows([0] * len(seen)), *cache[0], step[0].mask)[0, :, 0, 0]
            assert means.tolist() == pytest.approx([sum(each) / len(each) for each in seen], abs=0.01)
        elif action == "free":
            cache.free(sequence)
            del model[sequence]
            model[cache.allocate()] = []
        elif length and gone > max(length - window, 0):
            with pytest.raises(ValueError, match=f"given back its first {gone} tokens"):
                getattr(cache, action)(sequence, length)
        else:
            fork = getattr(cache, action)(sequence, length)
            model[sequence if fork is None else fork] = model[sequence][:length]
        for each, numbers in model.items():
            tail = held(cache, 0, each)
            assert held(cache, 1, each) == numbers and tail == numbers[len(numbers) - len(tail) :]
            assert len(tail) >= min(window, len(numbers))
    for sequence in model:
        cache.free(sequence)
    assert (cache.free_pages_in(0), cache.free_pages_in(1)) == (12, 60)


@pytest.mark.parametrize("window", [0, 3, 4, 5])
def test_a_stream_needs_one_page_more_than_its_window(window):
    cache = hybrid(window_left=window, pages=-(-window // 4) + 1, max_length=60)
    sequence = cache.allocate()
    for number in range(60):
        step = extend(cache, {sequence: [number]})
    assert type(step) is Step and step[1] is step
    assert_near(attention(rows([0]), *cache[0], step.mask), rows([59 - window / 2]))
    with pytest.raises(ValueError, match="61 tokens, but max_length is 60"):
        cache.reserve({sequence: 1})


def test_a_prompt_that_filled_the_pages_makes_room_though_it_sits_out():
    cache = hybrid()
    first, second = cache.allocate(), cache.allocate()
    step = extend(cache, {first: range(24)})
    assert (cache.free_pages, cache.free_pages_in(1), cache.pages) == (4, 26, 6)
    assert "4 of 6 and 26 of 32 pages" in repr(cache)

    with pytest.raises(OutOfPages, match="need 5 pages and 4 are free in layer 0"):
        cache.reserve({second: 17})
    assert held(cache, 0, first) == list(range(24))
    assert_near(attention(rows([0] * 24), *cache[0], step[0].mask)[:, 5:], rows(range(5, 24)) - 2.5)

    extend(cache, {second: range(100, 116)})
    assert (held(cache, 0, first), held(cache, 0, second)) == (list(range(16, 24)), list(range(100, 116)))


def test_running_out_in_a_later_layer_changes_no_earlier_one():
    cache = hybrid(pages=[6, 4])
    extend(cache, {cache.allocate(): range(16)})
    with pytest.raises(OutOfPages) as caught:
        cache.reserve({0: 1})
    assert pickle.loads(pickle.dumps(caught.value)).layer == 1
    assert held(cache, 0, 0) == list(range(16))


def test_the_latest_step_and_max_rollback_can_always_be_taken_back():
    cache = hybrid(max_rollback=3)
    sequence = cache.allocate()
    for length in range(3, 20):
        while cache.length(sequence) < length:
            extend(cache, {sequence: [cache.length(sequence)]})
        cache.reserve({sequence: 9})
        cache.truncate(sequence, length)
        cache.truncate(sequence, length - 3)
    for go_back in (cache.truncate, cache.fork):
        with pytest.raises(ValueError, match=r"0 or at least 13, not 12: in layer 0.*first 8 tokens.*max_rollback"):
            go_back(sequence, 12)
    assert (cache.sequences, held(cache, 0, sequence)) == ([0], list(range(8, 16)))
    cache.truncate(sequence, 0)
    assert cache.free_pages == cache.pages


def test_a_fork_keeps_the_pages_that_its_parent_leaves_behind():
    cache = hybrid()
    extend(cache, {cache.allocate(): range(20)})
    fork = cache.fork(0, 6)
    step = extend(cache, {0: [20], fork: [106]})
    assert (held(cache, 0, 0), held(cache, 0, fork)) == (list(range(12, 21)), [*range(6), 106])
    assert step[0].slots[1] == 6  # the fork became the only holder of its last page, and copied nothing


def test_the_wrong_mask_or_slots_are_refused():
    cache, token = hybrid(), rows([0])
    extend(cache, {cache.allocate(): range(20)})
    step = extend(cache, {0: [20]})
    for name in ("mask", "slots"):
        with pytest.raises(AttributeError, match=rf"use step\[layer\]\.{name}"):
            getattr(step, name)
    with pytest.raises(IndexError, match="from 0 to 1, not -1"):
        step[-1]
    with pytest.raises(ValueError, match="another layer's"):
        cache.append(0, token, token, step[1])
    with pytest.raises(ValueError, match=r"block_tables\[0, 0\] is -1"):
        attention(token, *cache[0], dataclasses.replace(step[0].mask, window_left=None))
    assert_near(attention(token, *cache[0], dataclasses.replace(step[0].mask, window_left=2)), rows([19]))

    twin, twin_step = copy.deepcopy((cache, step))
    cache.reserve({})
    twin.append(0, token, token, twin_step)
    for layer in range(2):
        with pytest.raises(ValueError, match="step that has ended"):
            attention(token, *cache[layer], step[layer].mask)
        with pytest.raises(ValueError, match="has ended"):
            cache.append(layer, token, token, step)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize("wider", [None, 9])
def test_the_mask_of_another_window_is_refused(wider, format, compiled):
    cache = hybrid(window_left=[5, wider], pages=32, max_length=64, key_format=format, device=DEVICE)
    own, other, query = cache.allocate(), cache.allocate(), rows([0], DEVICE)
    for _ in range(14):
        extend(cache, {own: [1]})
    extend(cache, {other: [100] * 8})  # into the pages that the first has given back
    latest = cache, extend(cache, {own: [1]})
    torch.compiler.reset()
    attend = torch.compile(attention, backend="aot_eager") if compiled else attention
    for cache, step in (latest, copy.deepcopy(latest)):
        for layer, (its, theirs) in enumerate([(wider, 5), (5, wider)]):
            assert_near(attend(query, *cache[layer], step[layer].mask), query + 1)
            # Neither an equal band nor a term makes it this layer's table.
            alike = dataclasses.replace(step[1 - layer].mask, window_left=theirs)
            for mask in (step[1 - layer].mask, alike, alike + query.new_zeros(1)):
                with pytest.raises(ValueError, match=f"window_left={its}, but key .* window_left={theirs}"):
                    attend(query, *cache[layer], mask)


def test_the_prefix_mask_of_another_window_is_refused():
    cache, tree, drafts = hybrid(), TreeAttnMetadata.from_tree_choices([(0,)]), rows([1, 1])
    extend(cache, {cache.allocate(): [1] * 9})
    masks = cache.prefix_masks([0], tree)
    for layer in range(2):
        assert_near(tree_attention(drafts, drafts, drafts, *cache[layer], tree.attention_bias, masks[layer]), drafts)
        with pytest.raises(ValueError, match="that layer's own mask"):
            tree_attention(drafts, drafts, drafts, *cache[layer], tree.attention_bias, masks[1 - layer])


@pytest.mark.parametrize("format", [None, INT8])
def test_a_page_that_was_given_back_shows_nothing_to_its_next_holder(format):
    cache = hybrid(key_format=[format, None], value_format=[format, None], device=DEVICE)
    cache.calibrate(0, rows([127]), rows([127]))
    extend(cache, {cache.allocate(): range(24)})
    cache.reserve({cache.allocate(): 16})
    assert cache.gather(0, 1)[1].isnan().all() and held(cache, 0, 0) == list(range(16, 24))
    if format is not None:
        cache.reserve({0: 0})  # which gives back the first of the tokens that never came
        with lost("reserved but not appended"):
            cache.reserve({1: 1})


@pytest.mark.parametrize("pad_sequences", [None, 4])
@pytest.mark.parametrize("window", [2, 5, 200])
def test_each_draft_has_the_window_of_its_depth(window, pad_sequences):
    cache = hybrid(window_left=[window, None], pages=32, device=DEVICE)
    tree = TreeAttnMetadata.from_tree_choices([(0,), (1,), (2,), (0, 0), (1, 0)], device=DEVICE)
    lengths, past = [23, 3, 0], random(3, 23, 1, 16, device=DEVICE)
    sequences = [cache.allocate() for _ in lengths]
    for sequence, span in ((0, slice(0, 15)), (1, slice(0, 3)), (0, slice(15, 23))):
        step = cache.reserve({sequence: span.stop - span.start})
        for layer in range(2):
            cache.append(layer, past[sequence, span], -past[sequence, span], step)
    query, key = random(2, pad_sequences or 3, 6, 1, 16, device=DEVICE, seed=1)

    masks = cache.prefix_masks(sequences, tree, pad_sequences=pad_sequences)
    for layer, reach in enumerate([window, 200]):
        out = tree_attention(query, key, -key, *cache[layer], tree.attention_bias, masks[layer])
        for sequence, length in enumerate(lengths):
            before = torch.arange(length) >= length + tree.tree_seq_position_ids.cpu()[:, None] - reach
            visible = torch.cat([before, tree.attention_bias.cpu() == 0], 1)
            keys = torch.cat([past[sequence, :length], key[sequence]])
            assert_near(out[sequence], plain.attention(query[sequence], keys, -keys, visible))


def test_padded_prefix_masks_are_the_same_tensors():
    cache, tree = hybrid(), TreeAttnMetadata.from_tree_choices([(0,)])
    extend(cache, {cache.allocate(): range(9)})
    with torch.inference_mode():
        early = torch.utils._pytree.tree_leaves(cache.prefix_masks([0], tree, pad_sequences=2))
    extend(cache, {0: range(9, 15)})
    late = torch.utils._pytree.tree_leaves(cache.prefix_masks([0], tree, pad_sequences=2))
    assert len(late) == 7 and [each.data_ptr() for each in early] == [each.data_ptr() for each in late]


def test_compiled_steps_share_a_graph_while_the_window_slides():
    cache = hybrid()
    sequence = cache.allocate()

    def forward(tokens, step):
        outs = []
        for layer in range(2):
            cache.append(layer, tokens, tokens, step)
            outs.append(attention(tokens * 0, *cache[layer], step[layer].mask)[0, -1, 0, 0])
        return outs

    torch.compiler.reset()
    compiled = torch.compile(forward, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for last in range(1, 40, 2):
            outs = compiled(rows([last - 1, last]), cache.reserve({sequence: 2}, pad_sequences=2, pad_tokens=2))
            assert outs == pytest.approx([(max(last - 5, 0) + last) / 2, last / 2], abs=1e-4)


def test_an_exported_program_takes_the_step_of_a_hybrid_cache():
    class Layer(torch.nn.Module):
        def forward(self, tokens, keys, values, step):
            write_kv(tokens, tokens, keys, values, step[0].slots)
            return attention(tokens * 0, keys, values, step[0].mask)

    example, cache = hybrid(), hybrid()
    program = torch.export.export(Layer(), (rows([0]), *example[0], example.reserve({example.allocate(): 1})))
    program.example_inputs = None
    torch.export.save(program, stored := io.BytesIO())
    extend(cache, {cache.allocate(): range(24)})
    assert_near(torch.export.load(stored).module()(rows([24]), *cache[0], cache.reserve({0: 1})), rows([21.5]))


@pytest.mark.gpu
def test_one_graph_serves_a_stream_without_waiting():
    cache = hybrid(window_left=[40, None], pages=[8, 32], page_size=16, head_dim=64, device="cuda", dtype=torch.half)
    texts, padding = random(150, 3, 1, 2, 1, 64, dtype=torch.half, device="cuda"), {"pad_sequences": 2, "pad_tokens": 2}
    tokens, sequence, graph = texts[0].clone(), cache.allocate(), torch.cuda.CUDAGraph()

    def forward(step):
        for layer in range(2):
            cache.append(layer, tokens[1], tokens[2], step)
        return [attention(tokens[0], *cache[layer], step[layer].mask) for layer in range(2)]

    forward(step := cache.reserve({sequence: 1}, **padding))
    with torch.cuda.graph(graph):
        outs = forward(step)
    for last in range(1, 150):
        tokens.copy_(texts[last])
        torch.cuda.set_sync_debug_mode("error")
        try:
            cache.reserve({sequence: 1}, **padding)
            graph.replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        query, key, value = texts[: last + 1, :, 0, 0].unbind(1)
        for out, window in zip(outs, [40, None], strict=True):
            assert_near(out[0, :1], plain.attention(query[-1:], key, value, band(1, last + 1, window)), 0.01)


def mixed(**options):
    formats = {"key_format": [INT8, None, INT8], "value_format": [FP8, "int4", FP8]}
    return PagedKVCache(**{"layers": 3, "kv_heads": [2, 1, 2], "head_dim": 4, "pages": 2} | formats | options)


def calibrated():
    cache, sample = mixed(), torch.tensor([[[0.1, -0.5, 0, 0], [0, 0, 1, 0]]])
    for layer, size in ((0, 2), (2, 0.25)):
        cache.calibrate(layer, sample * 127 * size, sample * 448 * size)
    return cache


def test_layers_that_differ_are_stored_as_version_2():
    # `torch.save(calibrated().state_dict(), ...)`. Never regenerate it: users have such files too.
    stored = torch.load(Path(__file__).with_name("state-version-2.pt"), weights_only=True)
    assert_same(calibrated().state_dict(), stored)
    cache = mixed(window_left=[None, None, 7])
    cache.load_state_dict(stored)
    assert [cache[layer][0].scale.item() for layer in (0, 2)] == [2, 0.25]
    assert cache[2][1].scale.flatten().tolist() == [0.125, 0.25]


def test_version_1_serves_layers_that_differ_only_in_their_windows():
    cache = blank(window_left=[7, None])
    cache.load_state_dict(VERSION_1)
    assert [cache[layer][0].scale.item() for layer in range(2)] == [2, 0.25]
    assert_same(cache.state_dict(), VERSION_1)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (VERSION_1, "its layers agree in heads and formats, and this one's differ"),
        (mixed(kv_heads=2).state_dict(), "its '1.kv_heads' is 2, and this one's 1"),
        (calibrated().state_dict() | {"2.key.scale": -torch.ones(1, 1)}, "'2.key.scale' holds -1.0 in layer 2"),
    ],
)
def test_bad_state_changes_nothing(state, message):
    cache = mixed()
    with pytest.raises(ValueError, match=message):
        cache.load_state_dict(state)
    assert_same(cache.state_dict(), mixed().state_dict())


def test_each_layer_is_calibrated_by_itself():
    cache, token = mixed(), torch.ones(1, 2, 4)
    cache.calibrate(0, token, token)
    with pytest.raises(ValueError, match="NaN or infinity in layer 2"):
        cache.calibrate(2, token / 0, token)
    step = cache.reserve({cache.allocate(): 1})
    cache.append(0, token, token, step)
    with pytest.raises(RuntimeError, match="layer 2 has no key scales yet"):
        cache.append(2, token, token, step)


CHAIN = TreeAttnMetadata.from_tree_choices([(0,), (0, 0)])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: hybrid(kv_heads=[1]), "kv_heads must have an entry for each of the 2 layers, not 1"),
        (lambda: hybrid(window_left=[None, -1]), "in layer 1, window_left must be at least 0"),
        (lambda: hybrid(head_dim=[16, 15], key_format="int4"), "in layer 1, key_format is .* not 15"),
        (lambda: hybrid(window_left=5), "layers 0 and 1 .* same pages, not 6 and 32"),
        (lambda: hybrid(window_left=[5, 6]), "every layer has a window.*give max_length"),
        (lambda: hybrid(max_rollback=-1), "max_rollback must be at least 0"),
        (lambda: hybrid().free_pages_in(2), "layer must be at most 1"),
        (lambda: hybrid().prefix_mask({}), r"use prefix_masks\(sequences, tree\)"),
        (lambda: hybrid().prefix_masks([], 3), "tree must be a TreeAttnMetadata"),
        (lambda: hybrid().prefix_masks([0], CHAIN), "sequence 0 is not in the cache"),
        (lambda: hybrid().prefix_masks([0, 0], CHAIN), "sequences must differ"),
        (lambda: hybrid(window_left=[1, None]).prefix_masks([], CHAIN), "2 deep, but layer 0 has window_left=1"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse()
