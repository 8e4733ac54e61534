import contextlib

import pytest
import torch

from attn import QuantizedKV
from attn.cache import Rope, write_kv
from attn.core.lost_writes import raise_pending
from tests.cache.plain import assert_near, lost, random, turned
from tests.harness.far import far_apart, takes_gigabytes

PAGES, PAGE_SIZE, HEADS = 3, 4, 3
SLOTS = [7, 0, 11, 2]


def blank(features, device, dtype=torch.float32):
    return torch.zeros(PAGES, PAGE_SIZE, HEADS, features, dtype=dtype, device=device)


def at(cache, slots=SLOTS):
    return cache.cpu().flatten(0, 1)[slots]


def indices(values, device, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=device)


def assert_same_codes(cache, expected, slots=SLOTS):
    assert torch.equal(at(cache.codes.view(torch.uint8), slots), expected.codes.view(torch.uint8))


def test_padding_touches_nothing(device):
    arena = torch.full((2, PAGES + 2, PAGE_SIZE, HEADS, 8), 7.0, device=device)
    key, value = random(2, 4, HEADS, 8, device=device)
    expected = arena.clone()
    expected[:, 2, 1], expected[:, 3, 3] = torch.stack([key[0], value[0]]), torch.stack([key[3], value[3]])

    assert write_kv(key, value, *arena[:, 1:-1], indices([5, -1, -1, 11], device)) is None
    assert torch.equal(arena, expected)


@pytest.mark.parametrize("slot", [12, -2, -(2**40), 2**32 + 1, 2**63 - 1])
def test_a_slot_outside_the_cache_is_reported(device, slot):
    arena = torch.zeros(PAGES + 2, PAGE_SIZE, HEADS, 8, device=device)
    with lost("slot lies outside the cache"):
        write_kv(random(2, HEADS, 8, device=device), None, arena[1:-1], None, indices([-1, slot], device))
    assert not arena.any()


def test_two_tokens_for_one_slot_are_reported(device):
    with lost("two tokens have the same slot"):
        write_kv(random(4, HEADS, 8, device=device), None, blank(8, device), None, indices([3, 1, -1, 3], device))


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3", "int4"])
@pytest.mark.parametrize("scale", [0.0, torch.finfo(torch.float32).tiny, torch.inf, torch.nan])
def test_a_head_with_no_usable_scale_takes_only_zeros(device, format, scale):
    scales = torch.tensor([[1.0], [scale], [1.0]], device=device)
    cache, key = QuantizedKV.quantize(blank(8, device), format, scale=scales), torch.ones(1, HEADS, 8, device=device)
    with lost("a fixed scale is zero or not finite"):
        write_kv(key, None, cache, None, indices([0], device))
    key[:, 1] = 0
    write_kv(key, None, cache, None, indices([0], device))
    assert at(cache.dequantize(), [0])[0, ::2].eq(1).all()


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3", "int4"])
def test_nan_under_a_fixed_scale_is_kept_or_reported(device, format):
    cache = QuantizedKV.quantize(blank(8, device), format, scale=torch.ones((), device=device))
    key = torch.ones(2, HEADS, 8, device=device)
    key[1, 2, 5] = torch.nan
    write_kv(key, None, cache, None, indices([0, -1], device))  # padding may hold anything
    with contextlib.nullcontext() if format == "fp8_e4m3" else lost("holds NaN"):
        write_kv(key, None, cache, None, indices([0, 1], device))
    assert cache.dequantize().isnan().sum() == (format == "fp8_e4m3")


@pytest.mark.parametrize("compiled", [False, True])
def test_a_cpu_refuses_a_lost_token_before_it_writes_any(compiled):
    torch.compiler.reset()
    write = torch.compile(write_kv, fullgraph=True, backend="aot_eager") if compiled else write_kv
    given = arguments(value_cache=coded(torch.int8, "int8", 1))
    given["value"][3, 0, 0], query = torch.nan, given["query"].clone()
    with pytest.raises(ValueError, match=r"holds NaN.*\(slot 2\)"):
        write(**given, out=given["query"])
    assert not given["key_cache"].any() and not given["value_cache"].codes.any()
    assert torch.equal(given["query"], query)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_graph_reports_a_lost_write_without_waiting(compiled):
    torch.compiler.reset()
    write = torch.compile(write_kv, fullgraph=True) if compiled else write_kv
    key, cache, slots = random(4, HEADS, 8, device="cuda"), blank(8, "cuda"), indices(SLOTS, "cuda")
    write(key, None, cache, None, slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        write(key, None, cache, None, slots)
    for _ in range(2):
        slots[0] = 12
        graph.replay()
        slots[0] = 1
        graph.replay()
        torch.cuda.synchronize()
        with pytest.raises(ValueError, match=r"an earlier write.*outside the cache"):
            write_kv(key, None, cache, None, slots)
        write_kv(key, None, cache, None, slots)


@pytest.mark.parametrize(
    ("dtype", "features", "pairs", "options"),
    [
        (torch.bfloat16, 128, 64, {}),
        (torch.float16, 40, 20, {"interleaved": True}),
        (torch.float32, 25, 5, {"first_feature": 13, "magnitude": 1.25}),
        (torch.float64, 12, 3, {"first_feature": 3, "interleaved": True}),
    ],
)
def test_rope_turns_queries_and_keys(device, dtype, features, pairs, options):
    """The tokens are slices of a fused projection, the cache is head-major, and the query is turned in place."""
    fused = random(2, 2, 12 + 2 * HEADS, features, dtype=dtype, device=device)
    query, key, value = fused.split([12, HEADS, HEADS], 2)
    caches = torch.zeros(2, PAGES, HEADS, PAGE_SIZE, features, dtype=dtype, device=device).transpose(2, 3)
    positions, frequencies = [0, 31, 5, 17], random(pairs, device=device).sigmoid()
    expected = [turned(x.flatten(0, 1), positions, frequencies, **options) for x in (query, key)]

    result = write_kv(
        key, value, *caches, indices(SLOTS, device, torch.int32),
        query=query, rope=Rope(frequencies, **options), positions=indices(positions, device), out=query,
    )  # fmt: skip
    assert result is query
    assert_near(query.flatten(0, 1), expected[0])
    assert_near(at(caches[0]), expected[1])
    assert torch.equal(at(caches[1]), value.flatten(0, 1).cpu())


def test_a_skipped_token_still_gets_its_query_and_values_are_optional(device):
    query, key = random(2, 2, HEADS, 8, device=device)
    cache, rope = blank(8, device, torch.float16), Rope.from_theta(8, device=device)
    positions = indices([1_000_000, 3], device)
    out = write_kv(key, None, cache, None, indices([-1, 6], device), query=query, rope=rope, positions=positions)

    assert_near(out[1:], turned(query[1:], [3], rope.frequencies))
    # The first frequency is 1, so this angle is exact, and shows whether a large one is reduced with care.
    assert_near(out[:1, :, ::4], turned(query[:1], [1_000_000], rope.frequencies)[..., ::4])
    assert_near(at(cache, [6]), turned(key[1:], [3], rope.frequencies))
    assert cache.count_nonzero() == HEADS * 8


@pytest.mark.parametrize(
    ("key_format", "value_format", "features", "groups"),
    [("int8", "fp8_e4m3", 64, 1), ("int4", "int4", 36, 3), ("fp8_e4m3", "int8", 10, 2)],
)
def test_fitted_codes_are_those_of_quantize(device, key_format, value_format, features, groups):
    tokens = random(2, len(SLOTS), HEADS, features).mul(3).pow(3)
    tokens[:, 0, 0], tokens[:, 1, 1] = 0, tokens[:, 1, 1].abs() + 5
    tokens, formats = tokens.bfloat16(), (key_format, value_format)
    caches = [QuantizedKV.quantize(blank(features, device), format, groups=groups) for format in formats]
    write_kv(*tokens.to(device), *caches, indices(SLOTS, device))

    for cache, rows, format in zip(caches, tokens, formats, strict=True):
        expected = QuantizedKV.quantize(rows, format, groups=groups)
        assert_same_codes(cache, expected)
        assert torch.equal(at(cache.dequantize()), expected.dequantize())
        assert not at(cache.scale, [1, 3, 4, 5, 6, 8, 9, 10]).any()


def test_fixed_scales_round_and_saturate_like_torch(device):
    """Every e4m3 value, the ties between them, the neighbours of those ties, and numbers past the range."""
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = torch.tensor([449, 465, 1e30, torch.inf, 1e-30, 0.5, 126.5])
    numbers = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), beyond])
    scale = torch.tensor([[1.0], [0.25], [0.3]])
    tokens = torch.cat([numbers, -numbers]).view(4, 1, -1) * scale
    formats = ("int8", "fp8_e4m3")
    caches = [QuantizedKV.quantize(blank(256, device), format, scale=scale.to(device)) for format in formats]
    write_kv(tokens.to(device), tokens.to(device), *caches, indices(SLOTS, device))

    for cache, format, highest in zip(caches, formats, (127, 448), strict=True):
        assert_same_codes(cache, QuantizedKV.quantize(tokens, format, scale=scale))
        assert cache.codes.float().abs().max() == highest
        assert torch.equal(cache.scale.cpu(), scale)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of overflow
@pytest.mark.parametrize("value", [120_000, torch.inf, -torch.inf, -70_000, 1e6])
def test_fitted_int4_never_saturates(device, value):
    cache, key = QuantizedKV.quantize(blank(8, device), "int4"), torch.zeros(1, HEADS, 8, device=device)
    key[0, 1, 5] = value
    if value in (-70_000, 1e6):
        with pytest.raises(ValueError, match="scale or shift past the range"):
            write_kv(key, None, cache, None, indices([0], device))
            cache.codes.cpu()  # waits for a GPU
            raise_pending()
        return
    write_kv(key, None, cache, None, indices([0], device))
    found = at(cache.dequantize(), [0])[0]
    assert not found[::2].any()
    assert found[1, 5] == value if value == 120_000 else not found[1].isfinite().any()


def test_xformers_rows_take_rope_and_keep_a_nan_visible(device):
    words = torch.zeros(PAGES, PAGE_SIZE, HEADS, 2 + 4 + 8 + 1, dtype=torch.int32, device=device)
    caches = (
        QuantizedKV.from_int4_words(words[..., :6], 2),
        QuantizedKV.from_fp8_words(words[..., 6:14], words[..., 14]),
    )
    key, value = random(2, len(SLOTS), HEADS, 32, device=device) + 2
    key[0, 0, 3] = value[0, 0, 3] = torch.nan
    rope, slots = Rope.from_theta(32, device=device), indices(SLOTS, device)
    write_kv(key, value, *caches, slots, rope=rope, positions=slots)

    for cache, expected, steps in zip(caches, (turned(key, SLOTS, rope.frequencies), value), (0.52, 17), strict=True):
        error = (at(cache.dequantize()) - expected.cpu()).abs().flatten(0, 1)
        assert error[0].isnan().all()
        assert (error <= steps * at(cache.scale).amax(-1).view(-1, 1))[1:].all()


@takes_gigabytes
@pytest.mark.parametrize("dimension", range(4), ids=["page", "row", "head", "feature"])
def test_offsets_past_32_bits(device, dimension):
    (cache,) = far_apart([torch.zeros(3, 3, 3, 16, dtype=torch.float16, device=device)], dimension)
    key = random(1, 3, 16, dtype=torch.float16, device=device)
    write_kv(key, None, cache, None, indices([8], device, torch.int32))
    assert torch.equal(cache[2, 2], key[0])


def arguments(**changes):
    key, value, query = random(3, len(SLOTS), HEADS, 8)
    slots = indices(SLOTS, "cpu")
    given = {"key": key, "value": value, "key_cache": blank(8, "cpu"), "value_cache": blank(8, "cpu"), "slots": slots}
    return given | {"query": query, "rope": Rope.from_theta(8), "positions": slots} | changes


def test_no_tokens():
    nothing = {name: arguments()[name][:0] for name in ("key", "value", "query", "slots", "positions")}
    assert write_kv(**arguments(**nothing)).shape == (0, HEADS, 8)


@pytest.mark.parametrize("format", [None, "int4", "fp8_e4m3"])
def test_compiles_to_one_graph_for_all_lengths(format):
    torch.compiler.reset()
    compiled = torch.compile(write_kv, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((2, "default"), (5, "fail_on_recompile")):
        key, value, query = (random(tokens, HEADS, 8, seed=seed) for seed in range(3))
        results = []
        for write in (write_kv, compiled):
            cache = blank(8, "cpu") if format is None else QuantizedKV.quantize(blank(8, "cpu"), format)
            lists = {"slots": torch.arange(tokens), "positions": torch.arange(tokens) + 3}
            with torch.compiler.set_stance(stance):
                out = write(**arguments(key=key, value=value, query=query, key_cache=cache, **lists))
            results.append((out, cache if format is None else cache.dequantize()))
        torch.testing.assert_close(*results, atol=0, rtol=0)


def coded(dtype, format, *scale_shape):
    width = 4 if format == "int4" else 8
    return QuantizedKV(blank(width, "cpu", dtype), format, torch.ones(scale_shape))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": None}, "key must be a tensor"),
        ({"key": torch.zeros(4, 8)}, r"key must be \[tokens, H, K\]"),
        ({"value": torch.zeros(5, HEADS, 8)}, "value must have the rank and tokens of key"),
        ({"value": None}, "value must be a tensor"),
        ({"value": torch.zeros(4, HEADS, 8, requires_grad=True)}, "value has requires_grad"),
        ({"value_cache": None}, "value_cache must be a tensor"),
        ({"value_cache": blank(4, "cpu")}, r"followed by value's \[3, 8\], not \[3, 4, 3, 4\]"),
        ({"value_cache": blank(8, "cpu")[:2]}, "the same pages"),
        ({"value_cache": blank(8, "meta")}, "value_cache is on meta"),
        ({"value_cache": blank(8, "cpu", torch.int8)}, "unless it is a QuantizedKV"),
        ({"value_cache": torch.zeros(8).expand(3, 4, 3, 8)}, "must not be expanded"),
        ({"value_cache": coded(torch.int8, "int8", 3, 4, 1, 1)}, "one for each head"),
        ({"value_cache": coded(torch.uint8, "int4", 3, 4, 3, 1)}, "needs a shift"),
        ({"slots": torch.zeros(4)}, "slots must be int32 or int64"),
        ({"slots": torch.arange(5)}, r"\[4\], not torch.int64 \[5\]"),
        ({"positions": None}, "positions is None"),
        ({"rope": Rope.from_theta(10)}, "features 0 to 10, but the head dim is 8"),
        ({"rope": 10000.0}, "rope must be a Rope"),
        ({"query": torch.zeros(4, 6, 4)}, "one head dim"),
        ({"out": torch.zeros(4, 1, 8)}, "out must have shape"),
        ({"query": None, "out": torch.zeros(4, 3, 8)}, "query is None"),
    ],
)
def test_bad_arguments_write_nothing(changes, message):
    given = arguments(**changes)
    with pytest.raises(ValueError, match=message):
        write_kv(**given)
    assert not given["key_cache"].any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda given: {"query": given["key"], "out": given["key"]}, "out .* share memory with key"),
        (lambda given: {"out": given["value"]}, "out .* share memory with value"),
        (lambda given: {"out": given["query"].view(HEADS, 4, 8).transpose(0, 1)}, "out .* with query"),
        (lambda given: {"out": given["key_cache"][1]}, "out .* with key_cache"),
        (lambda given: {"value": given["key_cache"][2]}, "key_cache .* with value"),
        (lambda given: {"value_cache": given["key_cache"]}, "key_cache .* with value_cache"),
        (lambda given: {"value_cache": torch.zeros(6, HEADS, 8).unfold(0, 4, 1).movedim(3, 1)}, "with itself"),
        (lambda given: {"positions": given["key_cache"].view(torch.int32)[0, 0, 0, :4]}, "with positions"),
        (lambda given: two_caches_with_one_scale(), "the scale of key_cache .* with the scale of value_cache"),
    ],
)
def test_what_is_written_shares_no_memory(changes, message):
    given = arguments()
    with pytest.raises(ValueError, match=message):
        write_kv(**given | changes(given))
    assert not given["key_cache"].any()


def two_caches_with_one_scale():
    keys = coded(torch.int8, "int8", PAGES, PAGE_SIZE, HEADS, 1)
    return {"key_cache": keys, "value_cache": QuantizedKV(keys.codes.clone(), "int8", keys.scale)}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Rope.from_theta(7), "even number"),
        (lambda: Rope.from_theta(8, 0), "theta must be positive"),
        (lambda: Rope(torch.ones(4).bfloat16()), "float32 or float64"),
        (lambda: Rope(torch.ones(4), first_feature=-1), "first_feature"),
    ],
)
def test_bad_ropes(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("name", ["key", "slots", "positions", "frequencies"])
def test_a_tensor_that_is_only_marked_as_negated_counts_with_its_sign(device, name):
    def written(key, slots, positions, frequencies):
        cache = blank(8, device)
        write_kv(key, None, cache, None, slots, rope=Rope(frequencies), positions=positions)
        return cache

    given = {"key": torch.randn(4, HEADS, 8, device=device), "frequencies": torch.ones(1, device=device)}
    given |= dict.fromkeys(("slots", "positions"), indices(SLOTS, device))
    assert torch.equal(written(**given | {name: torch._neg_view(-given[name])}), written(**given))
