"""Masks and magnitudes at which an online softmax goes wrong."""

import dataclasses
import math

import pytest
import torch

import attn
from tests.harness import (
    BACKENDS,
    GPU,
    Case,
    arguments,
    assert_accurate,
    check,
    make_inputs,
    on_backends,
    oracle,
    route,
    run,
    watching,
)
from tests.harness.catalogue import CACHED, CAUSAL

BIASED = Case(keys=72, batch=2 if GPU else 1, bias="bhqk")


@on_backends(BIASED)
def test_fully_masked_row_is_empty(case, backend):
    inputs = make_inputs(case)
    inputs.bias[:, :, 3] = -math.inf
    results = check(case, backend, inputs)
    assert (results["out"][:, 3] == 0).all()
    assert (results["lse"][:, :, 3] == -math.inf).all()


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.bfloat16).min], ids=["inf", "finfo_min"])
@on_backends(BIASED.but(queries=300 if GPU else 20, keys=300, batch=1))
def test_first_tiles_masked(case, backend, fill):
    inputs = make_inputs(case)
    inputs.bias[..., :256] = fill
    check(case, backend, inputs)


@on_backends({"bfloat16": BIASED.but(dtype=torch.bfloat16), "float32": BIASED.but(dtype=torch.float32)})
def test_row_at_finfo_min_weighs_keys_alike_in_both_passes(case, backend):
    inputs = make_inputs(case)
    inputs.bias[:, :, 3] = torch.finfo(case.dtype).min
    results = check(case, backend, inputs)
    torch.testing.assert_close(results["out"][:, 3].float(), inputs.value.float().mean(1), atol=4e-3, rtol=0)


@on_backends(BIASED.but(dtype=torch.float16))
def test_row_at_the_lowest_float16_is_as_if_unmasked(case, backend):
    inputs = make_inputs(case)
    inputs.bias[:, :, 3] = -65504
    results = run(case, backend, inputs)
    results["lse"][:, :, 3] += 65504
    inputs.bias[:, :, 3] = 0
    # Beside 65504, float32 resolves a score to 2^-8, which is bfloat16's precision.
    assert_accurate(results, case.but(dtype=torch.bfloat16), inputs, label=backend)


@on_backends(BIASED.but(dtype=torch.float32))
def test_weights_under_a_huge_fill_sum_to_one_in_both_passes(case, backend):
    inputs = make_inputs(case)
    inputs.bias[:, :, 3] = -1e9
    inputs.value.fill_(1)
    inputs.dout.zero_()[:, 3] = 1
    results = run(case, backend, inputs)
    assert [name for name, result in results.items() if not result.isfinite().all()] == []
    torch.testing.assert_close(results["out"], torch.ones_like(results["out"]))
    if "dvalue" in results:
        torch.testing.assert_close(results["dvalue"].sum(1), inputs.dout[:, 3])


@on_backends(Case(queries=5, keys=37, head_dim=16))
def test_very_low_scores(case, backend):
    inputs = make_inputs(case)
    inputs.query.fill_(50)
    inputs.key.fill_(-400)
    results = run(case, backend, inputs)
    assert [name for name, result in results.items() if not result.isfinite().all()] == []
    mean = inputs.value.float().mean(1, keepdim=True).expand(inputs.dout.shape)
    torch.testing.assert_close(results["out"].float(), mean, atol=4e-3, rtol=0)
    torch.testing.assert_close(results["lse"], torch.full_like(results["lse"], math.log(37) - 80000), atol=0.05, rtol=0)


HIGH = Case(queries=50, head_dim=128, dtype=torch.bfloat16)


@on_backends({"bfloat16": HIGH, "float16": HIGH.but(dtype=torch.float16)})
def test_very_high_scores(case, backend):
    inputs = make_inputs(case)
    for tensor in (inputs.query, inputs.key):
        tensor *= 100 if case.dtype == torch.float16 else 3e4
    results = run(case, backend, inputs)
    assert [name for name, result in results.items() if not result.isfinite().all()] == []
    # Plain PyTorch picks the wrong keys here, so its error would excuse anything.
    exact = oracle.solve(case, inputs, torch.float64).values
    torch.testing.assert_close(results["out"].double(), exact["out"], atol=5e-3, rtol=1e-3)
    torch.testing.assert_close(results["lse"].double(), exact["lse"], atol=0, rtol=1e-5)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if route(HIGH, (name, name))])
def test_an_lse_that_another_backend_rounded_down_does_not_overflow(backend):
    case = HIGH.but(heads=2 if GPU else 1)
    inputs = make_inputs(case)
    call = 3e4 * inputs.query, 3e4 * inputs.key, inputs.value
    out, lse = attn.memory_efficient_attention_forward_requires_grad(*call, op="reference")
    lowered = lse * (1 - 1e-6)
    *_, dvalue = attn.memory_efficient_attention_backward(inputs.dout, out, lowered, *call, op=backend)
    exact = oracle.solve(case, dataclasses.replace(inputs, query=call[0], key=call[1]), torch.float64).values
    torch.testing.assert_close(dvalue.double(), exact["dvalue"], atol=1e-2, rtol=1e-2)


@on_backends({"zero": CAUSAL.but(queries=40, scale=0.0), "negative": CAUSAL.but(queries=40, scale=-0.5)})
def test_scale_that_is_not_positive(case, backend):
    check(case, backend)


@on_backends(
    {
        "unmasked": Case(gradients=()),
        "causal": CAUSAL.but(gradients=()),
        "keys_to_split": Case(queries=6, keys=5000 if GPU else 300, heads=1, gradients=()),
    }
)
def test_nan_in_a_query_shows_in_its_row_alone(case, backend):
    inputs = make_inputs(case)
    clean, entry = check(case, backend, inputs), inputs.query[0, 5, 0, 7].item()
    inputs.query[0, 5, 0, 7] = math.nan
    results = dict(run(case, backend, inputs))
    inputs.query[0, 5, 0, 7] = entry
    # The others are held to the oracle: a NaN may send its neighbours down a path that rounds differently.
    for name, row in (("out", (0, 5, 0)), ("lse", (0, 0, 5))):
        assert results[name][row].isnan().all()
        results[name][row] = clean[name][row]
    assert_accurate(results, case, inputs)


@on_backends(
    {
        "top_left_tall": CAUSAL.but(queries=70, keys=20),
        "top_left_wide": CAUSAL.but(queries=20, keys=70),
        "bottom_right_tall": Case(queries=70, keys=20, right=0),
        "bottom_right_wide": Case(queries=20, keys=70, right=0),
        "window_past_the_keys": Case(queries=90, keys=30, left=4, right=40),
        "window_to_int32_max": Case(queries=90, keys=30, left=4, right=2**31 - 1),
        "window_from_int32_max": Case(queries=90, keys=30, left=2**31 - 1, right=40),
        "window_with_no_left": Case(queries=30, keys=90, left=0, right=3),
    }
)
def test_band_edges(case, backend):
    check(case, backend)


# One sequence for each offset. The interpreter's tiles all divide 64; a GPU's come in many sizes.
OFFSETS = tuple(range(510, 640)) if GPU else tuple(range(126, 131))
SLIDING = Case(queries=260, keys=904, left=512) if GPU else Case(queries=64, keys=200, left=128)


@on_backends(SLIDING.but(batch=len(OFFSETS), heads=1, right=0, top_left=True, offset=OFFSETS))
def test_band_edges_on_and_beside_the_edges_of_tiles(case, backend):
    """A tile that the band cuts by one corner still needs its mask."""
    inputs = make_inputs(case)
    inputs.query.zero_()  # so that the LSE counts a row's keys, and one too many shows
    check(case, backend, inputs)


@on_backends(Case(queries=70, left=0, right=0))
def test_window_of_one_returns_the_values(case, backend):
    inputs = make_inputs(case)
    torch.testing.assert_close(check(case, backend, inputs)["out"], inputs.value)


@on_backends(CACHED.but(queries=(2, 1), keys=(0, 9), gradients=()))
def test_merging_empty_parts_gives_an_empty_row(case, backend):
    inputs = make_inputs(case)
    _, keywords = arguments(case, inputs)
    with watching() as launches:
        out, lse = attn.memory_efficient_attention_partial(
            *(keywords[name] for name in ("query", "key", "value", "attn_bias")), op=backend, output_dtype=case.dtype
        )
    assert [launch.backend for launch in launches] == [backend]
    out, lse = attn.merge_attentions([out, out], [lse, lse], output_dtype=case.dtype)
    assert_accurate({"out": out, "lse": lse - math.log(2)}, case, inputs, label=backend)


@on_backends(CACHED.but(queries=(1, 1), keys=(1, 9000 if GPU else 600), right=0, gradients=()))
def test_decoding_a_short_sequence_beside_a_long_one(case, backend):
    check(case, backend)


@pytest.mark.gpu
@on_backends(Case(queries=1, keys=20000, head_dim=128, gradients=()), interpret=False)
def test_decoding_in_many_pieces(case, backend):
    """Some releases of Triton have miscompiled this shape."""
    check(case, backend)


@pytest.mark.parametrize("softcap", [1e9, 3e38])
@on_backends(Case(queries=4, keys=70, heads=1))
def test_a_huge_softcap_is_as_none(case, backend, softcap):
    inputs = make_inputs(case)
    assert_accurate(run(case.but(softcap=softcap), backend, inputs), route(case, backend).case, inputs)


@on_backends(Case(queries=4, keys=70, heads=1, softcap=1e-50))
def test_a_softcap_below_float32(case, backend):
    check(case, backend)


@on_backends(Case(queries=16, keys=1, batch=2, heads=4, dtype=torch.float16, softcap=50.0, scale=1.0, gradients=()))
def test_softcap_keeps_a_score_to_a_millionth(case, backend):
    """With one key, the LSE is the capped score. The scores run from far under the cap to far over it."""
    inputs = make_inputs(case)
    inputs.key.zero_()[..., 0] = 1
    scores = torch.cat([torch.logspace(-2, 1.39, 64), torch.linspace(22, 200, 64)]).view(2, 4, 16).half()
    scores[..., ::2] *= -1
    inputs.query[..., 0] = scores.mT
    lse = run(case, backend, inputs)["lse"].cpu().double()
    torch.testing.assert_close(lse, 50 * (scores.double() / 50).tanh(), atol=1e-6, rtol=2e-6)
