"""Float32 products made of bfloat16 terms, as on Hopper, on whatever runs the tests."""

import math

import pytest
import torch

from tests.harness import BACKENDS, Case, check, make_inputs

pytestmark = pytest.mark.skipif("triton_tiled" not in BACKENDS, reason="triton_tiled cannot run here")

FLOAT32 = Case(queries=70, keys=90, batch=1, heads=1, head_dim=64, dtype=torch.float32)


@pytest.fixture(autouse=True)
def _in_bfloat16_terms(monkeypatch):
    monkeypatch.setattr("attn.backends.triton.tiled.plan.precision_for", lambda *_: "bf16x6")


@pytest.mark.parametrize("size", [1, 1e-25, 1e25])
def test_results_are_as_accurate_as_float32_over_its_range(size):
    inputs = make_inputs(FLOAT32)
    inputs.query *= size
    inputs.key /= size
    check(FLOAT32, "triton_tiled", inputs)


def test_a_bias_may_hide_keys_and_whole_rows():
    case = FLOAT32.but(bias="bhqk")
    inputs = make_inputs(case)
    inputs.bias[..., :40] = inputs.bias[:, :, 3] = -math.inf
    inputs.bias[:, :, 5] = torch.finfo(torch.float32).min
    assert (check(case, "triton_tiled", inputs)["out"][:, 3] == 0).all()
