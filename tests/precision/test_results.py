"""`precision=` on each backend that has it: near float64, and the kernel nearer still to the emulation."""

import pytest
import torch

import attn
from attn import dispatch
from benchmarks.fp8 import plain_attention, relative_error, with_outliers
from tests.harness import DEVICE, Case, arguments, make_inputs
from tests.harness.oracle import solve

LIMITS = {"fp8": 0.07, "int8_fp8": 0.045}  # e4m3 is off by 0.027 on average, and two or four operands are rounded to it
PACKED = (130, 1, 0, 300, 128, 77)
PLAIN = Case(300, gradients=(), head_dim=128)
CASES = {
    "dense": PLAIN.but(batch=2),
    "one_key": PLAIN.but(queries=5, keys=1),
    "one_query": PLAIN.but(queries=1, keys=513),
    "whole_blocks": PLAIN.but(queries=256, keys=384),
    "causal": PLAIN.but(right=0, heads=4, kv_heads=2),
    "empty_rows": PLAIN.but(keys=20, right=0),
    "top_left": PLAIN.but(keys=700, right=0, top_left=True),
    "groups": PLAIN.but(heads=4, kv_heads=2, layout="BMGHK", strides="fused"),
    "expanded": PLAIN.but(heads=4, kv_heads=2, layout="expanded"),
    "no_heads": PLAIN.but(heads=1, layout="BMK"),
    "transposed": PLAIN.but(strides="transposed"),
    "window": PLAIN.but(queries=700, left=200, right=3),
    "packed": PLAIN.but(queries=PACKED, right=0, heads=4, kv_heads=1),
    "packed_cross": PLAIN.but(queries=PACKED, keys=(5, 260, 9, 0, 129, 128)),
    "padded_cache": PLAIN.but(queries=(3, 140), keys=(200, 141), cache="padded", right=0),
    "left_padding": PLAIN.but(batch=2, queries=140, keys=(200, 31), cache="gappy"),
    "d64_float16": PLAIN.but(head_dim=64, dtype=torch.float16, right=0),
    "d256": PLAIN.but(head_dim=256, right=0),
    "d256_values_64": PLAIN.but(head_dim=256, value_dim=64),
    "sinks_float32": PLAIN.but(keys=20, right=0, sinks=True, output_dtype=torch.float32),
    "softcap": PLAIN.but(softcap=2.0, right=0),
    "negative_scale": PLAIN.but(scale=-0.08, right=0),
    "zero_scale": PLAIN.but(scale=0.0, right=0),
}

each_precision = pytest.mark.parametrize("precision", LIMITS)
pytestmark = pytest.mark.parametrize("op", ["reference", pytest.param("cuda_tiled", marks=pytest.mark.target("sm_90"))])


def attend(case, inputs, precision, op):
    with dispatch.recording() as launches:
        keywords = arguments(case, inputs)[1]
        out, lse = attn.memory_efficient_attention(**keywords, precision=precision, op=op, return_lse=True)
    assert launches == [("forward", op)]
    return out.view(inputs.dout.shape), lse.flatten(1, -2)


def assert_near(results, expected, limit, lse_limit):
    (out, lse), (exact, exact_lse) = results, (tensor.double() for tensor in expected)
    assert relative_error(out, exact) <= limit
    assert ((out - exact).norm(dim=-1) <= 4 * limit * exact.norm(dim=-1)).all()
    torch.testing.assert_close(lse.double(), exact_lse, atol=lse_limit, rtol=1e-3)


def check(case, inputs, precision, op):
    results, exact = attend(case, inputs, precision, op), solve(case, inputs, torch.float64).values
    assert_near(results, (exact["out"], exact["lse"]), LIMITS[precision], 3 * LIMITS[precision])
    if op != "reference":
        # The tensor cores' short sums move the odd probability to the next code, up to 1/8 away. That shows in a
        # row with few keys, but not on average.
        emulated = attend(case, inputs, precision, "reference")
        assert_near(results, emulated, 0.02, 0.07)
        assert (results[1] - emulated[1])[emulated[1].isfinite()].abs().mean() < 0.005


@each_precision
@pytest.mark.parametrize("name", CASES)
def test_cases(op, precision, name):
    check(CASES[name], make_inputs(CASES[name]), precision, op)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("right", [None, 0])
def test_many_tiles_for_each_multiprocessor(op, head_dim, right):
    case = PLAIN.but(queries=1100, batch=2, heads=32, kv_heads=8, head_dim=head_dim, right=right)
    check(case, make_inputs(case), "fp8", op)


@each_precision
@pytest.mark.parametrize("name", ["dense", "packed", "softcap", "sinks_float32"])
def test_an_offset_shared_by_the_keys_costs_nothing_and_stays_in_the_lse(op, precision, name):
    inputs = make_inputs(CASES[name])
    inputs.key += 6 * inputs.key[0, 0]
    check(CASES[name], inputs, precision, op)


@each_precision
@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_zero_blocks(op, precision, name):
    inputs = make_inputs(PLAIN)
    getattr(inputs, name)[:, 128:256] = 0
    getattr(inputs, name)[:, :, 1] = 0
    check(PLAIN, inputs, precision, op)


@each_precision
@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_one_huge_outlier_spoils_no_row_that_does_not_see_its_block(op, precision, name):
    case = CASES["causal"]
    inputs = make_inputs(case)
    getattr(inputs, name)[0, 258, :, 7] = 1e6  # a key that the centre samples
    out, lse = attend(case, inputs, precision, op)
    exact = solve(case, inputs, torch.float64).values["out"]
    assert out.isfinite().all()
    assert lse.isfinite().all()
    assert relative_error(out[:, :256], exact[:, :256]) <= LIMITS[precision]
    # The rows that the outlier rules. Rounding may change the sign of a small feature of Q, and so the winner.
    ruled = (inputs.query[..., 7] > 0.2) if name == "key" else torch.ones_like(out[..., 0], dtype=torch.bool)
    ruled[:, :258] = False
    assert relative_error(out[ruled], exact[ruled]) <= 2 * LIMITS[precision]


@pytest.mark.parametrize(("precision", "size"), [("int8_fp8", 100), ("fp8", 1e4)])
def test_how_large_a_key_its_own_block_can_bear(op, precision, size):
    case = CASES["causal"]
    inputs = make_inputs(case)
    inputs.key[0, 250, :, 7] = size
    out, exact = attend(case, inputs, precision, op)[0], solve(case, inputs, torch.float64).values["out"]
    assert relative_error(out[:, 128:250], exact[:, 128:250]) <= LIMITS[precision]


@each_precision
@pytest.mark.parametrize("garbage", [1e30, torch.nan])
def test_a_sequence_is_deaf_to_its_neighbours(op, precision, garbage):
    case = CASES["packed"]
    inputs = make_inputs(case)
    own = slice(131, 431)
    out, lse = attend(case, inputs, precision, op)
    for tensor in (inputs.query, inputs.key, inputs.value):
        tensor[:, : own.start] = tensor[:, own.stop :] = garbage
    again, lse_again = attend(case, inputs, precision, op)
    assert torch.equal(again[:, own], out[:, own])
    assert torch.equal(lse_again[..., own], lse[..., own])


@each_precision
def test_a_nan_in_a_query_shows_in_its_row_alone(op, precision):
    inputs = make_inputs(PLAIN)
    inputs.query[0, 5, 1, 9] = torch.nan
    out, _ = attend(PLAIN, inputs, precision, op)
    assert out[0, 5, 1].isnan().all()
    assert out.isnan().sum() == out.shape[-1]


@each_precision
def test_very_high_scores_pick_one_key(op, precision):
    inputs = make_inputs(PLAIN)
    inputs.key *= 3e4
    inputs.query.copy_(inputs.key)
    assert relative_error(attend(PLAIN, inputs, precision, op)[0], inputs.value.double()) <= 0.035


@each_precision
@pytest.mark.parametrize("peak", [0, -1])
def test_a_long_faint_tail_keeps_its_share(op, precision, peak):
    """Each faint key weighs 2^-15 of the peak, too little for a running e4m3 sum; together they equal it."""
    case = PLAIN.but(queries=4, keys=1 << 15, heads=1, scale=1.0)
    inputs = make_inputs(case)
    inputs.query.zero_(), inputs.key.zero_(), inputs.value.fill_(1)
    inputs.query[..., 0], inputs.key[0, peak, 0, 0], inputs.value[0, peak] = 1, 10.4, 3
    assert (attend(case, inputs, precision, op)[0] - 2).abs().max() < 0.04


def test_outliers_cost_less_than_with_one_scale_for_the_tensor(op):
    generator = torch.Generator().manual_seed(0)
    normal = (torch.randn(1, 4096, 1, 128, generator=generator).bfloat16() for _ in range(3))
    query, key, value = (with_outliers(tensor, generator).to(DEVICE) for tensor in normal)
    exact = plain_attention(query, key, value, causal=False)
    per_tensor = relative_error(plain_attention(query, key, value, causal=False, rounded=True), exact)
    for precision, share in (("fp8", 0.6), ("int8_fp8", 0.35)):
        out = attn.memory_efficient_attention(query, key, value, precision=precision, op=op)
        assert relative_error(out, exact) <= share * per_tensor


def test_rows_outside_every_sequence_are_empty(op):
    inputs = make_inputs(PLAIN)
    mask = attn.bias.SequenceMask(cu_seqlens_q=torch.tensor([0, 10, 150], dtype=torch.int32, device=DEVICE))
    operands = inputs.query, inputs.key, inputs.value
    out, lse = attn.memory_efficient_attention(*operands, mask, precision="fp8", op=op, return_lse=True)
    exact = attn.memory_efficient_attention(*(x.double() for x in operands), mask, return_lse=True)
    assert_near((out, lse), exact, LIMITS["fp8"], 0.2)
