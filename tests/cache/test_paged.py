import copy
import dataclasses
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import attn
from attn.cache import OutOfPages, PagedKVCache, Quantization, Rope, write_kv
from tests.cache import plain
from tests.cache.plain import assert_near, random, turned
from tests.harness.case import DEVICE

HEADS, FEATURES = 2, 16


def small(**options):
    return PagedKVCache(**{"layers": 2, "kv_heads": HEADS, "head_dim": FEATURES, "pages": 6, "page_size": 4} | options)


def extend(cache, new):
    """Appends numbers to sequences. A key is filled with its number plus the layer, and its value negates that."""
    step = cache.reserve({sequence: len(numbers) for sequence, numbers in new.items()})
    numbers = torch.tensor([number for numbers in new.values() for number in numbers], dtype=torch.float32)
    rows = numbers.to(cache.device).view(1, -1, 1, 1).repeat(1, 1, HEADS, FEATURES)
    for layer in range(cache.layers):
        cache.append(layer, rows + layer, -rows - layer, step)
    return step


def contents(cache):
    """The inverse of `extend`, which every layer's keys and values must agree on."""
    held = {}
    for sequence in cache.sequences:
        copies = [
            (sign * rows[:, -1, -1] - layer).round().tolist()
            for layer in range(cache.layers)
            for sign, rows in zip((1, -1), cache.gather(layer, sequence), strict=True)
        ]
        assert copies == copies[:1] * len(copies)
        held[sequence] = copies[0]
    return held


@given(st.data(), st.sampled_from([1, 3, 4]), st.sampled_from([(None, None), ("int4", "fp8_e4m3")]))
def test_behaves_like_a_dictionary_of_lists(data, page_size, formats):
    cache = small(page_size=page_size, pages=7, key_format=formats[0], value_format=formats[1])
    model, fresh = {cache.allocate(): []}, iter(range(10_000))
    for action in data.draw(st.lists(st.sampled_from(["extend", "extend", "fork", "truncate", "free"]), min_size=10)):
        sequence = data.draw(st.sampled_from(sorted(model)))
        length = len(model[sequence]) - data.draw(st.integers(0, len(model[sequence])))
        if action == "fork":
            model[cache.fork(sequence, length)] = model[sequence][:length]
        elif action == "truncate":
            cache.truncate(sequence, length)
            model[sequence] = model[sequence][:length]
        elif action == "free":
            cache.free(sequence)
            del model[sequence]
            model[cache.allocate()] = []
        else:
            new = {each: [next(fresh) for _ in range(data.draw(st.integers(0, 3)))] for each in model}
            free = cache.free_pages
            try:
                extend(cache, new)
                model = {each: model[each] + new[each] for each in model}
            except OutOfPages as error:
                assert error.needed > error.free == cache.free_pages == free
        assert contents(cache) == model
    for sequence in model:
        cache.free(sequence)
    assert cache.free_pages == cache.pages


@pytest.mark.parametrize("formats", [{}, {"key_format": "int4", "value_format": "int8"}], ids=["numbers", "codes"])
def test_a_shared_page_is_copied_only_by_those_who_must(formats):
    cache = small(pages=4, **formats)
    first = cache.allocate()
    extend(cache, {first: range(6)})
    second, third = cache.fork(first), cache.fork(first)
    assert cache.free_pages == 2
    extend(cache, {first: [10], second: [20], third: [30]})  # the last to write keeps the page

    assert cache.free_pages == 0
    assert contents(cache) == {first: [*range(6), 10], second: [*range(6), 20], third: [*range(6), 30]}
    cache.free(first)
    assert cache.free_pages == 1


def test_a_cache_of_one_token_still_fits_its_scales():
    cache = small(pages=1, page_size=1, key_format="int8")
    extend(cache, {cache.allocate(): [500]})
    assert contents(cache) == {0: [500]}


def test_running_out_changes_nothing():
    cache = small(pages=3)
    first = cache.allocate()
    step = extend(cache, {first: range(6)})
    second = cache.fork(first)
    tables = step.slots, step.positions, step.mask.cu_seqlens_q, step.mask.key_lengths, step.mask.block_tables
    before = [table.clone() for table in tables], contents(cache)

    with pytest.raises(OutOfPages, match="need 2 pages and 1 are free") as caught:
        cache.reserve({first: 1, second: 3})
    assert all(map(torch.equal, tables, before[0]))
    assert (contents(cache), cache.free_pages) == (before[1], 1)
    assert pickle.loads(pickle.dumps(caught.value)).needed == 2
    with pytest.raises(OutOfPages):
        cache.reserve({first: 1000})


@pytest.mark.parametrize(
    ("formats", "tolerance"),
    [
        ({}, 2e-5),
        ({"key_format": Quantization("int8", per="layer"), "value_format": Quantization("fp8_e4m3", per="head")}, 0.1),
        ({"key_format": "int8", "value_format": Quantization("int4", groups=2)}, 0.2),
    ],
    ids=["plain", "calibrated", "fitted"],
)
def test_attention_over_mixed_and_padded_steps(formats, tolerance):
    cache, rope = small(device=DEVICE, **formats), Rope.from_theta(FEATURES, device=DEVICE)
    query, key, value = random(2, 9, 4 + 2 * HEADS, FEATURES, device=DEVICE).split([4, HEADS, HEADS], 2)
    cache.calibrate(1, key, value, headroom=1.5)
    if not formats:
        for rows in cache[1]:
            rows.fill_(torch.nan)
    turned_query, turned_key = ([turned(rows, range(9), rope.frequencies) for rows in x] for x in (query, key))
    expected = [plain.attention(*each) for each in zip(turned_query, turned_key, value, strict=True)]

    sequences = cache.allocate(), cache.allocate()
    for spans in ([slice(0, 7), slice(0, 0)], [slice(7, 8), slice(0, 5)], [slice(8, 9), slice(5, 6)]):
        counts = {sequence: span.stop - span.start for sequence, span in zip(sequences, spans, strict=True)}
        step, padding = cache.reserve(counts, pad_sequences=3, pad_tokens=8), 8 - sum(counts.values())
        q, k, v = (torch.cat([x[0, spans[0]], x[1, spans[1]], x[0, :padding]])[None] for x in (query, key, value))
        q = cache.append(1, k, v, step, query=q, rope=rope)
        out = attn.memory_efficient_attention(q, *cache[1], step.mask)
        wanted = [expected[0][spans[0]], expected[1][spans[1]], torch.zeros(padding, 4, FEATURES)]
        assert_near(out[0], torch.cat(wanted), tolerance)


@pytest.mark.parametrize("format", [None, "int8", Quantization("int4", groups=4)])
def test_values_in_keys(format):
    cache = small(value_dim=12, values_in_keys=True, key_format=format)
    sequence = cache.allocate()
    step, (query, key) = cache.reserve({sequence: 5}), random(2, 1, 5, HEADS, FEATURES)
    with pytest.raises(ValueError, match="value must be None"):
        cache.append(0, key, key, step)
    cache.append(0, key, None, step)

    keys, values = cache.gather(0, sequence)
    assert_near(keys, key[0], 0.1)
    assert torch.equal(values, keys[..., :12])
    assert_near(
        attn.memory_efficient_attention(query, *cache[0], step.mask)[0], plain.attention(query[0], keys, values)
    )
    assert 2 * cache.nbytes == small(key_format=format, value_format=format).nbytes


def test_padded_steps_are_the_same_tensors():
    with torch.inference_mode():
        cache = small()
    first, second = cache.allocate(), cache.allocate()
    early = cache.reserve({first: 5, second: 1}, pad_sequences=2, pad_tokens=6)
    cache.reserve({second: 2}, pad_sequences=2, pad_tokens=6)

    assert early.slots.tolist() == [9, 10, -1, -1, -1, -1]
    assert early.positions.tolist() == [1, 2, 0, 0, 0, 0]
    assert (early.mask.cu_seqlens_q.tolist(), early.mask.key_lengths.tolist()) == ([0, 2, 2], [3, 0])
    assert early.mask.block_tables[0, 0] == 2
    assert cache.reserve({}).slots.shape == (0,)


PADDED = {"pad_sequences": 2, "pad_tokens": 2}
ROWS = torch.ones(1, 2, HEADS, FEATURES)


@pytest.mark.parametrize("padding", [{}, {"pad_tokens": 2}, PADDED], ids=["plain", "tokens", "both"])
def test_a_step_that_has_ended_or_is_another_caches_is_refused(padding):
    cache, other = small(), small()
    first, second = cache.allocate(), cache.allocate()
    stale, foreign = cache.reserve({first: 2}, **padding), other.reserve({other.allocate(): 2}, **padding)
    current = cache.reserve({second: 2}, pad_tokens=2)
    for step in (stale, foreign):
        with pytest.raises(ValueError, match="not this cache's current"):
            cache.append(0, ROWS, ROWS, step)
    cache.prefix_mask({second: 1})
    with pytest.raises(ValueError, match="not this cache's current"):
        cache.append(0, ROWS, ROWS, current)
    assert not cache[0][0].nan_to_num().any()


def test_append_takes_as_many_tokens_as_the_step_has():
    cache = small()
    step = cache.reserve({cache.allocate(): 3})
    with pytest.raises(ValueError, match="key has 2 tokens, but the step has 3"):
        cache.append(0, ROWS, ROWS, step)
    assert not cache[0][0].nan_to_num().any()


def test_a_step_lasts_through_a_refusal_and_through_copies_of_its_fields():
    cache = small()
    sequence = cache.allocate()
    current = cache.reserve({sequence: 2}, **PADDED)
    with pytest.raises(OutOfPages):
        cache.reserve({sequence: 1000})
    for step in (current, dataclasses.replace(current, mask=None), pytree.tree_map(lambda tensor: tensor, current)):
        cache.append(0, ROWS, ROWS, step)
    assert torch.equal(cache.gather(0, sequence)[0], ROWS[0])
    assert len(pytree.tree_leaves(current)) == 5 and not isinstance(current, tuple)


def test_compiled_steps_share_a_graph():
    cache = small(pages=8)
    sequence = cache.allocate()

    def layer(rows, step):
        cache.append(0, rows, rows, step)
        return attn.memory_efficient_attention(rows, *cache[0], step.mask)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for number in range(4):
            compiled(ROWS * number, cache.reserve({sequence: 2}, **PADDED))
        compiled(ROWS, cache.reserve({cache.allocate(): 1}, **PADDED))
    assert cache.gather(0, sequence)[0][::2, 0, 0].tolist() == [0, 1, 2, 3]


def test_an_exported_program_is_saved_without_its_example_step():
    class Layer(torch.nn.Module):
        def forward(self, rows, keys, values, step):
            write_kv(rows, -rows, keys, values, step.slots)
            return attn.memory_efficient_attention(rows, keys, values, step.mask)

    def inputs(cache, counts):
        step = cache.reserve({cache.allocate(): count for count in counts})
        rows = torch.arange(3.0, device=cache.device).view(1, 3, 1, 1).repeat(1, 1, HEADS, FEATURES)
        return rows, *cache[0], step

    program = torch.export.export(Layer(), inputs(small(), [2, 1]))
    with pytest.raises(TypeError, match=r"Step cannot be pickled.*program\.example_inputs = None"):
        torch.export.save(program, io.BytesIO())
    program.example_inputs = None
    torch.export.save(program, stored := io.BytesIO())

    cache = small(layers=1)
    out = torch.export.load(stored).module()(*inputs(cache, [1, 2]))
    assert contents(cache) == {0: [0], 1: [1, 2]}
    torch.testing.assert_close(out, Layer()(*inputs(small(), [1, 2])))


@pytest.mark.parametrize("formats", [{}, {"key_format": "int4", "value_format": "fp8_e4m3"}], ids=["numbers", "codes"])
def test_a_deep_copy_goes_its_own_way(formats):
    cache = small(**formats)
    step = extend(cache, {cache.allocate(): [1, 2]})
    twin, twin_step = copy.deepcopy((cache, step))
    twin.append(0, *(rows[None] for rows in cache.gather(0, 0)), twin_step)
    extend(twin, {0: [3]})
    extend(twin, {twin.fork(0): [4]})
    assert (contents(cache), contents(twin)) == ({0: [1, 2]}, {0: [1, 2, 3], 1: [1, 2, 3, 4]})


@pytest.mark.parametrize("cache_first", [False, True])
def test_a_copied_step_ends_with_the_cache_whose_pages_it_names(cache_first):
    def attend(cache, mask):
        return attn.memory_efficient_attention(cache.gather(0, 0)[0][None], *cache[0], mask)

    cache = small()
    step = extend(cache, {cache.allocate(): [1, 2]})
    mask, alone, expected = copy.deepcopy(step.mask), copy.deepcopy(step), attend(cache, step.mask)
    twin, twin_step = copy.deepcopy((cache, step)) if cache_first else copy.deepcopy((step, cache))[::-1]
    assert torch.equal(attend(cache, mask), expected)
    cache.reserve({})
    assert torch.equal(attend(twin, twin_step.mask), expected)
    twin.reserve({})
    for owner, ended in ((cache, mask), (cache, alone.mask), (twin, twin_step.mask)):
        with pytest.raises(ValueError, match="step that has ended"):
            attend(owner, ended)
    with pytest.raises(ValueError, match="step that has ended"):
        attn.cache.write_kv(*cache.gather(0, 0), *cache[0], alone.slots)


@pytest.mark.parametrize("layer", [-1, 2])
def test_indexing_outside_the_layers(layer):
    with pytest.raises(IndexError, match=f"from 0 to 1, not {layer}"):
        small()[layer]


@pytest.mark.gpu
def test_one_graph_serves_a_changing_batch_without_waiting():
    formats = {"key_format": "int8", "value_format": "fp8_e4m3"}
    cache = small(device="cuda", dtype=torch.bfloat16, head_dim=64, pages=64, page_size=16, **formats)
    tokens = torch.zeros(3, 1, 4, HEADS, 64, dtype=torch.bfloat16, device="cuda")
    rope, padding = Rope.from_theta(64, device="cuda"), {"pad_sequences": 4, "pad_tokens": 4}

    def layer(step):
        query = cache.append(0, tokens[1], tokens[2], step, query=tokens[0], rope=rope)
        return query, attn.memory_efficient_attention(query, *cache[0], step.mask)

    running, graph = [cache.allocate()], torch.cuda.CUDAGraph()
    step = cache.reserve({running[0]: 1}, **padding)
    layer(step)
    with torch.cuda.graph(graph):
        query, out = layer(step)
    for number in range(150):
        if number % 29 == 5:
            running.append(cache.fork(running[0]))
        if len(running) > 3:
            cache.free(running.pop(1))
        tokens.copy_(random(*tokens.shape, seed=number))
        torch.cuda.set_sync_debug_mode("error")
        try:
            cache.reserve(dict.fromkeys(running, 1), **padding)
            graph.replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        for row, sequence in enumerate(running):
            assert_near(
                out[0, row : row + 1], plain.attention(query[0, row : row + 1], *cache.gather(0, sequence)), 0.03
            )
        assert not out[0, len(running) :].any()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda cache: cache.reserve({0: 1, 1: 1}), "sequence 1 is not in the cache"),
        (lambda cache: cache.reserve({0: -1}), r"new_tokens\[0\] must be at least 0"),
        (lambda cache: cache.reserve({0: 1.5}), "must be an int"),
        (lambda cache: cache.reserve([0]), "must be a dictionary"),
        (lambda cache: cache.reserve({0: 8}), "11 tokens, but max_length is 10"),
        (lambda cache: cache.reserve({0: 2}, pad_tokens=1), "pad_tokens must be at least 2"),
        (lambda cache: cache.reserve({0: 2}, pad_tokens=1000), "pad_tokens must be at most"),
        (lambda cache: cache.reserve({0: 2}, pad_sequences=3), "pad_sequences must be at most 2"),
        (lambda cache: cache.reserve({0: 1, 1: 1, 2: 1}), "max_batch is 2"),
        (lambda cache: cache.prefix_mask({1: 1}), "not in the cache"),
        (lambda cache: cache.free(1), "not in the cache"),
        (lambda cache: cache.fork(0, 4), "length must be at most 3"),
        (lambda cache: cache.truncate(0, -1), "length must be at least 0"),
        (lambda cache: cache.gather(2, 0), "layer must be at most 1"),
        (lambda cache: cache.append(-1, None, None, None), "layer must be at least 0"),
        (lambda cache: cache["0"], "layer must be an int"),
        (lambda cache: cache.append(0, None, None, None), "step must be the Step"),
    ],
)
def test_misuse_changes_nothing(misuse, message):
    cache = small(max_batch=2, max_length=10)
    extend(cache, {cache.allocate(): [4, 5, 6]})
    cache.free(cache.allocate())
    with pytest.raises(ValueError, match=message) as caught:
        misuse(cache)
    assert caught.type is ValueError
    assert (contents(cache), cache.free_pages) == ({0: [4, 5, 6]}, 5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: small(pages=0), "pages must be at least 1"),
        (lambda: small(pages=2**40), r"pages \* page_size must be at most"),
        (lambda: small(dtype=torch.int8), "dtype must be"),
        (lambda: small(key_format="fp4"), "format must be one of"),
        (lambda: small(value_format=torch.int8), "value_format must be a Quantization"),
        (lambda: small(key_format=Quantization("int4", groups=16)), "multiple of 32, not 16"),
        (lambda: small(values_in_keys=True, value_dim=17), "at most head_dim"),
        (lambda: small(values_in_keys=True, value_dim=6, key_format=Quantization("int8", groups=4)), "multiple of 4"),
        (lambda: Quantization("int4", per="layer"), "per must be 'token'"),
        (lambda: Quantization("int8", per="page"), "per must be"),
    ],
)
def test_bad_options(build, message):
    with pytest.raises(ValueError, match=message) as caught:
        build()
    assert caught.type is ValueError
