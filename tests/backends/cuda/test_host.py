"""The host's side, as far as it goes without a GPU."""

from unittest import mock

import pytest
import torch

import attn
from attn import dispatch
from attn.backends import cuda
from attn.backends.cuda import backward_tiles, key_copies, key_splits, params, timeline, turns
from attn.backends.cuda.variants import Bias, Features
from attn.core.mask import MaskSpec
from attn.core.prepared import CACHE
from attn.core.problem import Problem
from attn.core.target import Target
from attn.jit import nvrtc
from tests.backends.cuda import without_gpu

QUERY = torch.zeros(2, 24, 1, 4, 64, dtype=torch.bfloat16)
PROBLEM = Problem(QUERY, QUERY, QUERY, MaskSpec(), 0.125)


@pytest.mark.parametrize("value", [1, 2, 3, 7, 12, 16, 28, 1000, 70000, 2**31 - 1])
def test_a_divisor_divides(value):
    _, magic, shift = params.divisor(value).values()
    for n in (0, 1, value - 1, value, 5 * value % 2**31, 123456789, 2**31 - 1):
        assert ((n * magic >> 32) + n) % 2**32 >> shift == n // value


@pytest.mark.parametrize(
    ("bias", "kind"),
    [
        (QUERY.new_zeros(1, 1, 4, 24, 24), Bias.TILED_BIAS),
        (QUERY.new_zeros(2, 1, 1, 1, 24), Bias.KEY_BIAS),
        (QUERY.new_zeros(1, 1, 4, 24, 25)[..., :24], Bias.GATHERED_BIAS),
        (QUERY.new_zeros(1, 1, 4, 24, 32)[..., 1:25], Bias.GATHERED_BIAS),
        (QUERY.new_zeros(1, 1, 4, 24, 1), Bias.GATHERED_BIAS),
        (torch.zeros(1, 1, 4, 24, 24), Bias.GATHERED_BIAS),
    ],
)
def test_tma_gets_only_a_bias_that_it_can_read(bias, kind):
    assert params.features_of(PROBLEM._replace(mask=MaskSpec(bias=bias))).bias is kind


def outlined(batch, queries, keys, heads, kv_heads=None, **mask):
    query, key = (
        QUERY.new_zeros(()).expand(batch, rows, 1, count, 128)
        for rows, count in ((queries, heads), (keys, kv_heads or heads))
    )
    return Problem(query, key, key, MaskSpec(**mask), 0.125)


@pytest.mark.parametrize(
    ("problem", "ordered", "rounds"),
    [
        (outlined(1, 40, 77, 2), True, True),  # no tile has another to wait for
        (outlined(1, 400, 400, 2), False, False),
        (outlined(40, 400, 400, 16), True, True),
        (outlined(20, 1000, 1000, 16), True, False),
        (outlined(20, 1000, 1000, 16, right=0), True, True),
        (outlined(2, 8000, 8000, 16), False, False),
        (outlined(2, 8000, 8000, 16, left=200, right=0), True, True),
    ],
)
def test_tiles_take_turns_unasked_where_their_chain_is_short_for_the_sums(problem, ordered, rounds):
    tiles = backward_tiles.choose(Features(), torch.bfloat16, False)
    assert turns.choose(problem, tiles, 1, deterministic=False) == (ordered, rounds)
    assert turns.choose(problem, tiles, 1, deterministic=True).ordered


@pytest.mark.parametrize(
    ("queries", "keys", "copied"), [(2000, 30000, True), (100, 30000, False), (2000, 70000, False)]
)
def test_keys_are_copied_only_for_many_queries_and_into_bounded_memory(queries, keys, copied):
    shape = key_splits.Shape(queries, keys, 32, True, 132)
    assert key_copies.pays(outlined(1, queries, keys, 32, 8), shape) is copied


def test_spans_survive_the_clock_wrapping():
    def mark(clock, activity):
        return (clock << 3 | timeline.ACTIVITIES.index(activity)) % 2**32 - 2**32 * (clock >> 28 & 1)

    first = [mark(2**29 - 10, "multiply"), mark(2**29 + 20, "softmax"), mark(2**29 + 50, "wait"), 0]
    second = [mark(2**29 + 5, "load"), mark(2**29 + 6, "wait"), 0, 0]
    assert timeline.spans_of([first, [0] * 4, second]) == [
        (0, "multiply", 0, 30),
        (0, "softmax", 30, 60),
        (2, "load", 15, 16),
    ]


@pytest.mark.parametrize(
    ("shape", "options", "forward", "backward"),
    [
        ((2, 4096, 8, 128), {}, "cuda_tiled", "cuda_tiled"),
        ((2, 4096, 8, 72), {"p": 0.1, "softcap": 30.0}, "cuda_tiled", "cuda_tiled"),
        ((2, 4096, 8, 512), {}, "cuda_tiled", "triton_tiled"),
        ((2, 4096, 8, 100), {}, "triton_tiled", "triton_tiled"),
        (
            (1, 64, 1, 64),
            {"attn_bias": torch.empty(64, 64, device="meta", requires_grad=True)},
            "cuda_tiled",
            "cuda_tiled",
        ),
    ],
)
def test_dispatch_on_hopper(shape, options, forward, backward):
    tensor = torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)
    explanation = attn.explain(tensor, tensor, tensor, target="sm_90", **options)
    assert (explanation.forward, explanation.backward) == (forward, backward)


@pytest.mark.parametrize(("head_dim", "backward"), [(128, "cuda_tiled"), (256, "triton_tiled")])
def test_a_learned_table_and_a_rule_stay_on_hopper_while_there_are_registers(head_dim, backward):
    tensor, table = torch.empty(1, 300, 2, head_dim).bfloat16().requires_grad_(), torch.zeros(9, requires_grad=True)
    mask = attn.bias.FunctionMask(lambda b, h, i, j: i % 3 != j % 3, 300, 300)
    chosen = attn.explain(
        tensor, tensor, tensor, mask, score_mod=lambda s, b, h, i, j: s * table[i % 9], target="sm_90"
    )
    assert (chosen.forward, chosen.backward) == ("cuda_tiled", backward)


def test_deterministic_mode_leaves_only_a_learned_bias_to_another_backward():
    tensor = torch.empty(2, 4096, 8, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        biases = None, torch.empty(4096, 4096, device="meta", requires_grad=True)
        chosen = [attn.explain(tensor, tensor, tensor, bias, target="sm_90").backward for bias in biases]
    finally:
        torch.use_deterministic_algorithms(False)
    assert chosen == ["cuda_tiled", "triton_tiled"]


def test_a_missing_compiler_is_a_refusal_with_a_mend(monkeypatch):
    monkeypatch.setattr(nvrtc, "load", mock.Mock(side_effect=nvrtc.Unavailable("CuPy is not installed")))
    monkeypatch.setattr(cuda, "_compiler_refusals", cuda._compiler_refusals.__wrapped__)
    (refusal,) = cuda.machine_refusals(Target("cuda", "sm_90"))
    assert "CuPy is not installed" in refusal.reason
    assert "pip install cupy-cuda" in refusal.mend


@pytest.fixture
def started(monkeypatch):
    with mock.patch.dict(CACHE, clear=True):
        yield without_gpu.pretend(monkeypatch.setattr)


def rows(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(("queries", "name"), [(1, "cuda_decode"), (300, "cuda_tiled")])
def test_one_prepared_launch_follows_a_growing_head_major_cache(started, queries, name):
    for length in (600, 601, 777, 1024):
        query, (key, value) = rows(2, queries, 8, 128), rows(2, 2, 2, length, 128).transpose(2, 3)
        with dispatch.recording() as launches:
            attn.memory_efficient_attention(query, key, value, scale=1 / length)
        assert [launch.implementation for launch in launches] == [name]
        stored = ("v", "rows", "tensor") if queries == 1 else ("ranks", 0, "v", "tensor")
        assert started[-1].field(*stored, "data") == value.data_ptr()
        assert started[-1].field(*stored, "head_stride") == 2 * value.stride(2)
        assert started[-1].field("mask", "key_capacity") == length
        assert started[-1].field("scoring", "scale") == pytest.approx(1 / length)
    assert len(CACHE) == 1


def test_a_backward_pass_is_two_kernels_that_agree(started):
    for length in (101, 111):
        query, key = rows(4, length, 32, 64).requires_grad_(), rows(4, length, 32, 64)
        out = attn.memory_efficient_attention(query, key, key, attn.bias.LowerTriangularMask())
        (dq,) = torch.autograd.grad(out, query, out)
        start, main = started[-2:]
        assert (start.name, main.name) == ("attn_backward_start", "attn_backward")
        assert start.field("semaphores", "data") == main.field("dq_semaphores", "data")
        assert (main.field("dq_sums", "rows"), main.field("dq", "data")) == (length, dq.data_ptr())
        assert start.field("delta") == main.field("delta")
    assert len(CACHE) == 2


def test_a_mixed_batch_is_shared_by_two_kernels(started):
    mask = attn.bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 200, 1], 512, [400, 200, 9])
    with dispatch.recording() as launches:
        attn.memory_efficient_attention(rows(1, 202, 8, 128), *rows(2, 1, 1536, 2, 128), mask)
    assert [launch.implementation for launch in launches] == ["cuda_tiled", "cuda_decode"]
    assert started[0].field("schedule", "spare_rows") == started[1].field("stream_k", "most_queries")
