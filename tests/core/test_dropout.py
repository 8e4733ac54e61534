"""The statistics of the dropout rule. The conformance tests tie every backend to this same mask."""

import math

import pytest
import torch

from attn.core.dropout import Dropout
from tests.harness.oracle import dropout_keeps

# The two words of each differ, as they do once `SEED_OFFSET` is added. Equal words give a symmetric mask.
SEEDS = [1, 2**32, -7, 0x1234_5678_9ABC_DEF0]
SIGMAS = 5


def standardised(seed, p):
    """[4, 512, 512] with mean 0 and variance 1, if the rule keeps with probability 1 - p."""
    keeps = dropout_keeps(seed, p, range(4), range(512), range(512))
    return (keeps.double() - (1 - p)) / math.sqrt(p * (1 - p))


def z_score(samples):
    return abs(samples.sum().item()) / math.sqrt(samples.numel())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_rate_is_p_overall_and_binomial_in_rows_and_columns(seed, p):
    x = standardised(seed, p)
    assert z_score(x) < SIGMAS
    for dimension in (1, 2):
        squared_sums = x.sum(dimension).square() / x.shape[dimension]
        assert z_score((squared_sums - 1) / math.sqrt(2)) < SIGMAS


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("p", [0.1, 0.5])
def test_neighbours_are_independent(seed, p):
    x = standardised(seed, p)
    products = {
        **{f"rows {lag} apart": x[:, lag:] * x[:, :-lag] for lag in (1, 2, 64)},
        **{f"columns {lag} apart": x[..., lag:] * x[..., :-lag] for lag in (1, 2, 64)},
        "heads": x[1:] * x[:-1],
        "transposed": (x * x.mT).triu(1) * math.sqrt(2),
        "corners of a square": x[:, ::2, ::2] * x[:, 1::2, ::2] * x[:, ::2, 1::2] * x[:, 1::2, 1::2],
        "next seed": x * standardised(seed + 1, p),
    }
    assert {name: z for name, product in products.items() if (z := z_score(product)) >= SIGMAS} == {}


@pytest.mark.parametrize("seed", SEEDS)
def test_pairs_of_rows_agree_no_more_than_chance(seed):
    x = standardised(seed, 0.5)
    rows, others = torch.triu_indices(512, 512, 1)
    correlations = (x @ x.mT)[:, rows, others] / math.sqrt(512)
    assert z_score((correlations.square() - 1) / math.sqrt(2)) < SIGMAS


@pytest.mark.parametrize("p", [1e-9, 0.1, 0.5, 1 - 1e-9])
def test_scale_makes_the_expected_weight_one(p):
    dropout = Dropout(p, torch.zeros(1, dtype=torch.int64))
    assert dropout.threshold / 65536 == pytest.approx(p, abs=1 / 65536)
    assert (1 - dropout.threshold / 65536) * dropout.keep_scale == pytest.approx(1)
