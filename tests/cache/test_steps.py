"""No request meets another's tokens: not by a step that has ended, nor by one that was never appended."""

import contextlib
import dataclasses
import io
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attn
from attn.cache import PagedKVCache, Quantization, tree_attention, write_kv
from tests.cache.plain import lost
from tests.harness.case import DEVICE

attention = attn.memory_efficient_attention
PADDED = {"pad_sequences": 2, "pad_tokens": 4}
any_padding = pytest.mark.parametrize("padding", [{}, {"pad_sequences": 2}, PADDED], ids=["plain", "sequences", "both"])
INT8, FP8 = Quantization("int8", per="layer"), Quantization("fp8_e4m3", per="head")


def small(device=DEVICE, **options):
    cache = PagedKVCache(
        **{"layers": 2, "kv_heads": 1, "head_dim": 16, "pages": 8, "page_size": 4} | options, device=device
    )
    for layer in range(cache.layers):
        cache.calibrate(layer, tokens(1, 7), tokens(1, 7))
    return cache


def tokens(count, value, device=DEVICE):
    return torch.full((1, count, 1, 16), float(value), device=device)


def extend(cache, sequence, count, value, **padding):
    step, new = cache.reserve({sequence: count}, **padding), tokens(count, value, cache.device)
    for layer in range(cache.layers):
        cache.append(layer, new, new, step)
    return step


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


@any_padding
@pytest.mark.parametrize("by_prefix_mask", [False, True])
def test_every_use_of_an_ended_step_is_refused(padding, by_prefix_mask):
    cache, new = small(), tokens(4, 1)
    with torch.inference_mode():
        step = extend(cache, cache.allocate(), 4, 1, **padding)
    windowed = dataclasses.replace(step.mask, window_left=2)
    attention(new, *cache[0], step.mask)  # a plan must not spare the next call its checks
    other = cache.allocate()
    cache.prefix_mask({other: 4}) if by_prefix_mask else extend(cache, other, 4, 7, **padding)

    for mask in (step.mask, windowed, step.mask + torch.zeros(1, device=DEVICE)):
        with pytest.raises(ValueError, match="step that has ended"):
            attention(new, *cache[0], mask)
    with pytest.raises(ValueError, match="step that has ended"):
        write_kv(new, new, *cache[0], step.slots)
    with pytest.raises(ValueError, match="not this cache's current"):
        cache.append(0, new, new, step)
    assert cache.gather(0, other)[1].eq(7).all()


@pytest.mark.parametrize("sequences", [None, 2])
def test_an_ended_prefix_mask_is_refused(sequences):
    cache, drafts = small(), tokens(1, 0)
    first, second = cache.allocate(), cache.allocate()
    extend(cache, first, 4, 1)
    extend(cache, second, 4, 7)
    ended, current = (cache.prefix_mask({each: 1}, pad_sequences=sequences) for each in (first, second))
    given = drafts, drafts, drafts, *cache[0], torch.zeros(1, 1, device=DEVICE)
    torch.testing.assert_close(tree_attention(*given, current), tokens(1, 7 * 4 / 5))
    with pytest.raises(ValueError, match="step that has ended"):
        tree_attention(*given, ended)


@any_padding
@pytest.mark.parametrize("use", ["append", "write_kv", "attention"])
def test_compiled_code_tells_an_ended_step_from_the_current_one(padding, use):
    cache = small()
    functions = {
        "append": lambda new, step: cache.append(0, new, new, step),
        "write_kv": lambda new, step: write_kv(new, new, *cache[0], step.slots),
        "attention": lambda new, step: attention(new, *cache[0], step.mask),
    }
    run, steps = compiled(functions[use], fullgraph=True), []
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(3):
            steps.append(extend(cache, last := cache.allocate(), 4, 1, **padding))
            run(tokens(4, 1), steps[-1])
    # The compiler wraps the error of a function that has to be one graph.
    with pytest.raises((ValueError, RuntimeError), match="has ended"):
        run(tokens(4, 7), steps[0])
    assert cache.gather(0, last)[1].eq(1).all()


def test_compiled_append_refuses_the_step_of_another_cache():
    cache, other = small(), small()
    run = compiled(lambda new, step: cache.append(0, new, new, step))
    run(tokens(4, 1), cache.reserve({cache.allocate(): 4}))
    with pytest.raises(ValueError, match="another cache's"):
        run(tokens(4, 7), other.reserve({other.allocate(): 4}))


class Write(torch.nn.Module):
    def forward(self, new, keys, values, step):
        write_kv(new, new, keys, values, step.slots)


@any_padding
def test_a_program_that_sees_only_tensors_cannot_write_by_an_ended_step(padding):
    cache = small()
    ended = extend(cache, cache.allocate(), 4, 1, **padding)
    program = torch.export.export(Write(), (tokens(4, 1), *(each.clone() for each in cache[0]), ended)).module()
    cache.free(0)
    extend(cache, cache.allocate(), 4, 7)
    with lost("step that has ended"):
        program(tokens(4, 1), *cache[0], ended)
    assert cache.gather(0, 1)[1].eq(7).all()
    assert ended.mask.key_lengths[0] > cache.max_length  # which attention reports


def test_append_cannot_be_exported():
    class Append(torch.nn.Module):
        def forward(self, new, step):
            cache.append(0, new, new, step)

    cache = small()
    with pytest.raises(ValueError, match="own copy of the pages"):
        torch.export.export(Append(), (tokens(4, 1), cache.reserve({cache.allocate(): 4})))


def test_the_mask_of_a_step_can_be_saved():
    cache = small()
    step = extend(cache, cache.allocate(), 4, 1)
    torch.save(step.mask, stored := io.BytesIO())
    mask = torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    torch.testing.assert_close(attention(tokens(4, 0), *cache[0], mask), tokens(4, 1))


@pytest.mark.parametrize(("padding", "legal"), [({}, [6]), ({"pad_tokens": 8}, [6, 7, 8])])
def test_a_query_has_the_rows_of_its_step(padding, legal):
    cache = small()
    step = cache.reserve({cache.allocate(): 3, cache.allocate(): 3}, **padding)
    for rows in range(2, 10):
        refusal = pytest.raises(ValueError, match=f"step of 6 tokens, but query has {rows}")
        with contextlib.nullcontext() if rows in legal else refusal:
            attention(tokens(rows, 0), *cache[0], step.mask)


def test_threads_that_share_a_cache_get_their_own_result_or_an_error():
    cache = small("cpu", layers=1, pages=16)

    def serve(value):
        for _ in range(150):
            sequence = cache.allocate()
            with contextlib.suppress(ValueError):
                step = extend(cache, sequence, 4, value)
                out = attention(tokens(4, 0, "cpu"), *cache[0], step.mask)
                assert (out.isnan() | (out - value).abs().lt(1e-4)).all()
            cache.free(sequence)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(serve, [1, 4, 7]))
    finally:
        sys.setswitchinterval(interval)
    assert cache.free_pages == cache.pages


def after_a_failed_pass(formats, where):
    """Layer 1 never gets three tokens, whose slots held a 7: on a freed page, past a truncation, or in a copy."""
    cache = small(key_format=formats[0], value_format=formats[1])
    sequence = cache.allocate()
    extend(cache, sequence, 1, 1)
    if where == "freed":
        extend(cache, sequence, 3, 1)
        extend(cache, gone := cache.allocate(), 8, 7)
        cache.free(gone)
    else:
        extend(cache, sequence, 3, 7)
        cache.truncate(sequence, 1) if where == "truncated" else (sequence := cache.fork(sequence, 1))
    length = cache.length(sequence)
    cache.append(0, tokens(3, 1), tokens(3, 1), cache.reserve({sequence: 3}))
    return cache, sequence, length


FORMATS = [(None, None), ("int8", Quantization("int4", groups=2)), (INT8, FP8), (FP8, INT8), (INT8, INT8)]


@pytest.mark.parametrize("where", ["freed", "truncated", "forked"])
@pytest.mark.parametrize("formats", FORMATS, ids=["numbers", "by token", "int8 keys", "int8 values", "int8"])
def test_tokens_that_never_came_are_nan_until_they_are_truncated(formats, where):
    cache, sequence, length = after_a_failed_pass(formats, where)
    for rows in cache.gather(1, sequence):
        assert rows[length:].isnan().all() and not rows[:length].isnan().any()
    fork = cache.fork(sequence)
    if formats == (INT8, INT8):
        for begin in (cache.reserve, cache.prefix_mask):
            with lost("reserved but not appended"):
                begin({cache.fork(fork): 1})
    else:
        assert attention(tokens(3, 1), *cache[1], extend(cache, fork, 3, 1).mask).isnan().all()

    cache.truncate(sequence, length)
    out = attention(tokens(3, 1), *cache[1], extend(cache, sequence, 3, 1).mask)
    torch.testing.assert_close(out, tokens(3, 1), atol=0.05, rtol=0)


@pytest.mark.parametrize("how", ["append", "write_kv"])
def test_a_cache_calibrated_on_zeros_or_not_at_all_loses_no_token_in_silence(how):
    cache = PagedKVCache(layers=1, kv_heads=1, head_dim=16, pages=1, key_format=INT8, device=DEVICE)
    if how == "append":
        cache.calibrate(0, tokens(1, 0), tokens(1, 0))
    step, new = cache.reserve({cache.allocate(): 2}), tokens(2, 1)
    with lost("calibrate on real tokens"):
        cache.append(0, new, new, step) if how == "append" else write_kv(new, new, *cache[0], step.slots)


@pytest.mark.gpu
def test_checking_for_tokens_that_never_came_does_not_wait():
    cache = small(key_format=INT8, value_format=INT8)
    extend(cache, cache.allocate(), 3, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step = cache.reserve({0: 1, cache.fork(0): 2})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.positions.tolist() == [3, 3, 4]


@pytest.mark.parametrize("method", ["reserve", "prefix_mask"])
def test_a_step_does_not_cost_batch_times_longest(method):
    cache = PagedKVCache(layers=1, kv_heads=1, head_dim=1, pages=17_000, page_size=1)
    counts = {cache.allocate(): 1 for _ in range(64)}
    cache.reserve(counts | {0: 1 << 14})
    tracemalloc.start()
    try:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            getattr(cache, method)(counts)
            on_the_host = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    in_a_tensor = max(event.nbytes() for event in profile.kineto_results.events())
    assert max(on_the_host, in_a_tensor) < 1 << 20  # the padded table is 4 MB
