"""Keys long enough to be split, which the conformance suite's small cases are not. Cases share kernels on a GPU."""

import contextlib
import dataclasses

import pytest
import torch

import attn
from attn import dispatch, ops
from attn.backends import cuda, decoding
from attn.core.target import target_named, target_of
from attn.ops import preparing
from benchmarks.decode_calls import software_fp8, triton_only
from tests.harness import BACKENDS, DEVICE, GPU, Case, arguments, assert_accurate, check, make_inputs, run

pytestmark = pytest.mark.skipif("split_k" not in BACKENDS, reason="split_k cannot run here")

LONG = 20000 if GPU else 420
DECODE = Case(queries=1, keys=LONG, heads=4, kv_heads=1, gradients=())
PAGED = DECODE.but(queries=(1, 1, 0, 1, 1), keys=(1, LONG, 9, 0, 70), cache="paged", right=0)
SCORES = {"alibi": True, "softcap": 3.0, "sinks": True}
CASES = {
    "dense": DECODE.but(batch=3 if GPU else 1),
    "head_dim_128": DECODE.but(head_dim=128),  # which some releases of Triton have miscompiled
    "skewed": PAGED,
    "window": PAGED.but(left=290),
    "pages_of_1": PAGED.but(page_size=1),
    "gappy": PAGED.but(cache="gappy"),
    "every_feature": PAGED.but(queries=(2, 3, 0, 1, 1), heads=6, kv_heads=2, bias="hqk", keep="qk", **SCORES),
    "expanded": DECODE.but(heads=8, kv_heads=2, layout="expanded"),
    "more_heads_than_a_tile_has_rows": DECODE.but(heads=96, keys=300 if GPU else 40),
    "float32": DECODE.but(dtype=torch.float32, head_dim=80),
}


HAS_CUDA_KERNEL = not any(cuda.DECODE.machine_refusals(target_of(DEVICE)))


@pytest.fixture(autouse=True, params=["triton", *["cuda"] * HAS_CUDA_KERNEL])
def kernel(request):
    """On Hopper the usual calls have a CUDA kernel, and the Triton ones need testing all the same."""
    with triton_only() if request.param == "triton" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("name", CASES)
def test_split_keys(name):
    check(CASES[name], "split_k")


@pytest.mark.parametrize("left", [None, 270])
@pytest.mark.parametrize("queries", range(1, 17) if GPU else (2, 16))
def test_merged_heads_keep_their_positions(queries, left):
    case = DECODE.but(queries=queries, keys=2000 if GPU else 300, right=0, left=left)
    inputs = make_inputs(case)
    merged = check(case, "split_k", inputs)
    _, keywords = arguments(case, inputs)
    apart = {name: keywords[name].repeat(1, 1, case.heads, 1) for name in ("key", "value")}
    unmerged = attn.memory_efficient_attention(**keywords | apart, op="reference")
    torch.testing.assert_close(merged["out"], unmerged, atol=4e-3, rtol=2e-2)


def test_latent_attention_reads_values_from_the_keys():
    case = PAGED.but(
        queries=(1, 1), keys=(LONG if GPU else 260, 5), heads=16, head_dim=576, value_dim=512, page_size=64
    )
    inputs = make_inputs(case)
    inputs.value = inputs.key[..., :512]
    check(case, "split_k", inputs)


def test_a_row_at_the_lowest_bias_weighs_all_its_splits_alike():
    case = CASES["every_feature"]
    inputs = make_inputs(case)
    inputs.bias[:] = torch.finfo(case.dtype).min
    inputs.sinks[:] = -torch.inf
    inputs.keep[:] = True
    out = run(case, "split_k", inputs)["out"]
    mean = inputs.value[0, case.sequences[1].slots].float().mean(0).repeat_interleave(3, 0)
    torch.testing.assert_close(out[0, 4].float(), mean, atol=1e-3, rtol=1e-2)


def test_a_window_reads_nothing_before_it():
    case = CASES["window"]
    inputs = make_inputs(case)
    expected = run(case, "split_k", inputs)["out"]
    for cache in (inputs.key, inputs.value):
        cache[0, case.sequences[1].slots[: -case.left - 1]] = torch.nan
    assert torch.equal(run(case, "split_k", inputs)["out"], expected)


def test_spare_multiprocessors_change_only_the_split():
    with ops.sparing_sms(1000):
        check(PAGED, "split_k")


@pytest.mark.parametrize("cache", [None, "paged"])
@pytest.mark.parametrize(("sequences", "workers"), [(2, 4), (2, 17), (4, 2), (3, 2)])
def test_stream_k_ranges_that_end_with_sequences_and_ranges_that_do_not(sequences, workers, cache, monkeypatch):
    from attn.backends.triton.decode import schedule, splits

    monkeypatch.setattr(schedule, "multiprocessors_of", lambda device: workers)
    monkeypatch.setattr(splits, "grid_for", lambda problem, plan, _: schedule.grid_for(problem, plan, 1))
    paged = PAGED.but(queries=(1,) * sequences, keys=(300,) * sequences)
    check(paged if cache else DECODE.but(batch=sequences, keys=300), "split_k")


def test_more_splits_than_are_combined_at_once(monkeypatch):
    from attn.backends.triton.decode import combine, schedule

    monkeypatch.setattr(schedule, "multiprocessors_of", lambda device: 4)
    monkeypatch.setattr(combine, "SHORT", combine.SHORT._replace(floats=2 * DECODE.head_dim))
    check(DECODE, "split_k")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("per", ["layer", "head"])
def test_fp8_with_and_without_hardware(per, dtype, monkeypatch):
    query = torch.randn(1, 1, 8, 64, dtype=dtype, device=DEVICE)
    numbers = torch.randn(2, 1, 300, 2, 64, device=DEVICE) * table(1, 3)[:, None]
    call = query, *(attn.QuantizedKV.quantize(each, "fp8_e4m3", per=per) for each in numbers)
    expected = attn.memory_efficient_attention(query.float(), *(kv.dequantize() for kv in call[1:]), op="reference")
    with software_fp8():
        software = attn.memory_efficient_attention(*call, op="split_k")
    if not GPU:  # The interpreter then scales as it would for the hardware.
        monkeypatch.setattr("attn.backends.triton.decode.plan.converts_fp8", lambda target: True)
    for out in (software, attn.memory_efficient_attention(*call, op="split_k")):
        torch.testing.assert_close(out.float(), expected, atol=0.02, rtol=0.01)


def table(*numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


def served(sequences, rows):
    """A query, K, V and mask whose tables a test may overwrite."""
    pages = 320 // 16
    query = torch.randn(1, rows, 4, 64, dtype=torch.bfloat16, device=DEVICE)
    key, value = torch.randn(2, sequences * pages, 16, 1, 64, dtype=torch.bfloat16, device=DEVICE)
    mask = attn.bias.SequenceMask(
        cu_seqlens_q=table(*range(sequences + 1)),
        key_lengths=table(*[320] * sequences),
        block_tables=table(*range(sequences * pages)).view(sequences, pages),
        page_size=16,
        causal=True,
        max_seqlen_q=1,
    )
    return query, key, value, mask


def assert_like_reference(results, *call):
    expected = attn.memory_efficient_attention(*call, return_lse=True, op="reference")
    torch.testing.assert_close(results, expected, atol=1e-2, rtol=2e-2)


def test_a_wrong_bound_on_the_queries_is_harmless():
    call = *_, mask = served(3, 12)
    mask.cu_seqlens_q.copy_(table(0, 9, 10, 11))
    mask.key_lengths.copy_(table(320, 0, 300))
    assert_like_reference(attn.memory_efficient_attention(*call, return_lse=True, op="split_k"), *call)


def test_more_sequences_than_are_measured_at_once():
    count = 600
    call = *_, mask = served(count, 3)
    mask.cu_seqlens_q.copy_(table(0, *[1] * 299, *[2] * 300, 3))
    assert_like_reference(attn.memory_efficient_attention(*call, return_lse=True, op="split_k"), *call)


@pytest.mark.gpu
def test_a_graph_follows_lengths_and_tables():
    call = *_, mask = served(8, 8)
    attn.memory_efficient_attention(*call, return_lse=True)
    graph = torch.cuda.CUDAGraph()
    with dispatch.recording() as launches, torch.cuda.graph(graph):
        results = attn.memory_efficient_attention(*call, return_lse=True)
    assert launches == [("forward", "split_k")]
    for _ in range(4):
        mask.key_lengths.random_(0, 321)
        mask.block_tables.copy_(mask.block_tables.flip(0, 1))
        graph.replay()
        assert_like_reference(results, *call)


@pytest.mark.gpu
def test_a_repeated_call_reads_its_own_tensors():
    calls = [served(8, 8) for _ in range(3)]
    for number, (*_, mask) in enumerate(calls):
        mask.key_lengths.sub_(50 * number)
    query, key, _, mask = calls[0]
    for call in ((query, key, key, mask), *calls):
        assert_like_reference(attn.memory_efficient_attention(*call, return_lse=True, op="split_k"), *call)


MIXED = PAGED.but(queries=(1, 70, 3, 17, 16), keys=(LONG, 90, 0, 17, 300))


@pytest.mark.parametrize("invariant", [False, True])
def test_mixed_batch(invariant, monkeypatch):
    if not GPU:  # dispatch would pass over the interpreter
        monkeypatch.setattr(preparing, "target_of", lambda device: target_named("sm_100"))
    inputs = make_inputs(MIXED)
    with dispatch.recording() as launches:
        keywords = arguments(MIXED, inputs)[1]
        out, lse = attn.memory_efficient_attention(**keywords, return_lse=True, batch_invariant=invariant)
    assert [name == decoding.BACKEND for _, name in launches] == [False, True]
    assert_accurate({"out": out, "lse": lse}, MIXED, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("starts", [(0, 1, 41, 42), (0, 1, 101, 102), (0, 1, 2, 3)])
def test_a_mixed_batch_fills_the_rows_that_no_sequence_owns(starts):
    query, key, value, mask = served(3, 128)
    mask = dataclasses.replace(mask, cu_seqlens_q=table(*starts), max_seqlen_q=100)
    out = torch.full_like(query, torch.nan)
    with dispatch.recording() as launches:
        results = attn.memory_efficient_attention(query, key, value, mask, return_lse=True, out=out)
    assert len(launches) == 2
    assert_like_reference(results, query, key, value, mask)


@pytest.mark.parametrize("op", [None, "split_k"])
def test_batch_invariance(op):
    lengths = (5000, 17, 9000, 300, *range(1, 6000, 100), 40) if GPU else (600, 17, 300)
    queries = (1, 3, *[1] * (len(lengths) - 3), 40 if op is None else 1)
    case = PAGED.but(queries=queries, keys=lengths)
    inputs = make_inputs(case)
    starts = table(0, *queries).cumsum(0, dtype=torch.int32)

    def attend(first, end):
        mask = attn.bias.SequenceMask(
            cu_seqlens_q=starts[first : end + 1] - starts[first],
            key_lengths=table(*lengths[first:end]),
            block_tables=inputs.block_tables[first:end].clone(),
            page_size=case.page_size,
            causal=True,
        )
        call = inputs.query[:, starts[first] : starts[end]], inputs.key, inputs.value, mask
        return attn.memory_efficient_attention(*call, return_lse=True, op=op, batch_invariant=True)

    out, lse = attend(0, len(lengths))
    assert_accurate({"out": out, "lse": lse}, case, inputs)
    for number in (0, 1, len(lengths) - 1):
        rows = slice(starts[number], starts[number + 1])
        out_alone, lse_alone = attend(number, number + 1)
        assert torch.equal(out_alone, out[:, rows])
        assert torch.equal(lse_alone, lse[..., rows])
