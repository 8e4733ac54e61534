"""Paths of the Hopper kernels that the shared conformance cases do not single out."""

import pytest
import torch

import attn
from attn import ops
from attn.backends.cuda import timeline
from tests.harness import Case, check, make_inputs, run

pytestmark = pytest.mark.hopper

DENSE = Case(queries=700, keys=904, batch=3, heads=12, head_dim=128)
CAUSAL = DENSE.but(right=0)
PACKED = Case(queries=(300, 0, 1, 515, 129), keys=(300, 7, 260, 515, 0), heads=8, right=0)
PAGED = Case(queries=(200, 1, 130), keys=(1500, 257, 130), heads=8, kv_heads=2, head_dim=128, cache="paged", right=0)
EVERYTHING = {"softcap": 4.0, "alibi": True, "sinks": True, "p": 0.2, "bias": "hqk", "left": 300, "lse_gradient": True}

# Heads over 256 wide, which two blocks share. Their backward pass is not cuda_tiled's.
CLUSTERED = {
    "long": Case(queries=2200, keys=1100, batch=2, heads=6, head_dim=512),
    "long_causal": Case(queries=2200, heads=12, head_dim=512, right=0),
    "packed": PACKED.but(head_dim=512, heads=24, kv_heads=2, left=200, dtype=torch.float16),
    "paged": PAGED.but(head_dim=512),
    "everything": CAUSAL.but(head_dim=512, kv_heads=4, **EVERYTHING),
    "uneven_halves": PACKED.but(head_dim=264),
    "uneven_halves_float32_output": CAUSAL.but(head_dim=504, output_dtype=torch.float32),
    "narrow_values": PACKED.but(head_dim=320, value_dim=8),
}
CASES = {
    **{f"clustered_{name}": case.but(gradients=(), lse_gradient=False) for name, case in CLUSTERED.items()},
    **{f"head_dim_{dim}": PACKED.but(head_dim=dim) for dim in (8, 40, 80, 96, 136, 160, 192, 200, 256)},
    **{f"everything_{dim}": CAUSAL.but(head_dim=dim, kv_heads=4, **EVERYTHING) for dim in (128, 192, 256)},
    **{f"pages_of_{size}": PAGED.but(page_size=size) for size in (16, 48, 256)},
    **{f"bias_{dims}": DENSE.but(bias=dims) for dims in ("hqk", "bk", "hq")},
    **{f"long_{dim}": Case(queries=2200, keys=4200, batch=2, heads=10, head_dim=dim) for dim in (64, 128, 256)},
    **{f"long_causal_{dim}": Case(queries=4200, heads=12, head_dim=dim, right=0) for dim in (64, 128, 256)},
    "clustered_backward_window_dropout": CAUSAL.but(head_dim=256, batch=1, kv_heads=1, left=200, p=0.1),
    "clustered_backward_gathered": PACKED.but(head_dim=256, kv_heads=4, bias="qk", keep="qk", alibi=True, softcap=4.0),
    "one_block_of_a_cluster_has_no_keys": DENSE.but(keys=60, head_dim=256),
    "narrow_values": CAUSAL.but(head_dim=256, value_dim=24),
    "wide_values": CAUSAL.but(head_dim=32, value_dim=256),
    "widest_values": CAUSAL.but(head_dim=64, value_dim=504, gradients=()),
    "head_dim_392": CAUSAL.but(head_dim=392, heads=2),
    "head_dim_512_bias": CAUSAL.but(head_dim=512, heads=2, bias="qk"),
    "paged_window_bias": PAGED.but(left=200, bias="qk"),
    "huge_softcap": CAUSAL.but(softcap=1e9),
    "softcap_of_which_few_scores_reach_half": CAUSAL.but(softcap=7.0),
    "dropout": CAUSAL.but(p=0.1, dtype=torch.float16),
    "heads_summed_in_registers": CAUSAL.but(heads=32, kv_heads=16),
    "heads_summed_in_pairs": CAUSAL.but(queries=4100, keys=4100, batch=1, heads=16, kv_heads=4),
    "heads_summed_in_memory": CAUSAL.but(batch=1, kv_heads=1),
    "float32_output": CAUSAL.but(output_dtype=torch.float32, gradients=()),
    "few_keys": DENSE.but(queries=5000, keys=77, batch=1, heads=4, kv_heads=2),
    "few_key_tiles": DENSE.but(queries=5000, keys=300, batch=1, heads=2, head_dim=64),
    "one_tile_of_keys": DENSE.but(keys=128, left=20, right=0),
    "few_queries": DENSE.but(queries=100, keys=8000, batch=1, heads=4, sinks=True, right=0),
    "short_chunk_on_a_long_cache": PAGED.but(queries=(200, 70), keys=(9000, 300), left=7000),
    "hundreds_of_sequences": PACKED.but(queries=tuple(n * 29 % 70 for n in range(150)), keys=None, heads=2),
}
NO_BIAS_GRADIENT = ("query", "key", "value", "sinks")


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]
    check(case.but(gradients=case.gradients and NO_BIAS_GRADIENT), "cuda_tiled")


def test_a_listed_block_may_start_on_freed_pages():
    torch.manual_seed(0)
    query, cache = torch.randn(1, 100, 2, 128, device="cuda"), torch.randn(32, 16, 2, 128, device="cuda")
    table = torch.arange(32, dtype=torch.int32, device="cuda")[None]
    table[0, :22] = -1
    lengths = {"key_lengths": table.new_tensor([500]), "block_tables": table, "page_size": 16}
    mask = attn.bias.SequenceMask(**lengths, causal=True, window_left=40)
    mask = mask & attn.bias.BlockSparseMask(torch.ones(1, 4, dtype=torch.bool, device="cuda"), 128)
    query, cache = query.half(), cache.half()
    out, expected = (
        attn.memory_efficient_attention(query, cache, cache, mask, op=op) for op in ("cuda_tiled", "reference")
    )
    torch.testing.assert_close(out, expected, atol=2e-3, rtol=2e-3)


REPEATED = {
    "dense": DENSE.but(queries=2200, keys=2200),
    "grouped_causal": CASES["heads_summed_in_memory"].but(queries=3000, keys=3000),
    "packed_window": PACKED.but(queries=(900, 0, 1, 1515), keys=None, left=400, kv_heads=2),
    "clustered": CAUSAL.but(head_dim=256),
    "split_queries": CASES["few_key_tiles"],
}


@pytest.mark.parametrize("name", REPEATED)
def test_deterministic_gradients_repeat_beside_a_competing_stream(name):
    case, rival = REPEATED[name], torch.cuda.Stream()
    inputs, square = make_inputs(case), torch.ones(4096, 4096, device="cuda")
    torch.use_deterministic_algorithms(True)
    try:
        first = check(case, "cuda_tiled", inputs)
        for turn in range(12):
            with torch.cuda.stream(rival):
                for _ in range(turn):
                    square.cos_()
            again = run(case, ("cuda_tiled", "cuda_tiled"), inputs)
            assert all(torch.equal(first[part], again[part]) for part in first)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("spare", [7, 131, 1000])
def test_fewer_multiprocessors(spare):
    with ops.sparing_sms(spare):
        for case in (DENSE, CAUSAL, PACKED, PACKED.but(head_dim=256), CASES["clustered_packed"]):
            check(case, "cuda_tiled")


@pytest.mark.parametrize("head_dim", [128, 512])
def test_streams_and_graphs_do_not_share_tile_counters(head_dim):
    query = torch.randn(2, 3000, 8, head_dim, device="cuda", dtype=torch.bfloat16)

    def attend():
        return attn.memory_efficient_attention(query, query, query, attn.bias.LowerTriangularMask(), op="cuda_tiled")

    expected, graphs, results = attend(), [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results.append(attend())
    streams = [torch.cuda.Stream() for _ in graphs]
    with ops.sparing_sms(70):  # so that launches really run side by side
        for _ in range(10):
            for stream, graph in zip(streams, graphs, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
                    results.append(attend())
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


def test_the_timeline_shows_each_activity_and_changes_no_result():
    query = torch.randn(2, 2048, 16, 128, device="cuda", dtype=torch.bfloat16)
    expected = attn.memory_efficient_attention(query, query, query)
    with timeline.recording() as spans:
        assert torch.equal(attn.memory_efficient_attention(query, query, query), expected)
    assert {span.activity for span in spans} == {"wait", "load", "multiply", "softmax", "store"}
    assert all(0 <= span.start <= span.end < 10**7 for span in spans)
