"""Errors that a bound on each element lets through: a few percent more on average, and drift in long sums."""

import pytest
import torch

import attn
from tests.harness import BACKENDS, DEVICE, GPU
from tests.harness.backends import DECODER
from tests.harness.case import HALF

KERNELS = [name for name in BACKENDS if name != "reference"]


def rms(error):
    return error.double().square().mean().sqrt().item()


def weights_of(query, key, causal):
    """[B, H, Mq, Mk] in float64, each over its row's largest."""
    scores = torch.einsum("bmhk,bnhk->bhmn", query.double(), key.double()) * query.shape[-1] ** -0.5
    if causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=DEVICE).triu(key.shape[1] - query.shape[1] + 1)
        scores.masked_fill_(hidden, -torch.inf)
    return (scores - scores.amax(-1, keepdim=True)).exp()


def weighted(weights, totals, value):
    return (weights @ value.double().transpose(1, 2) / totals).transpose(1, 2)


def peaked(kind, queries, keys, width, dtype):
    generator = torch.Generator(DEVICE).manual_seed(0)
    query, key, value = (torch.randn(1, n, 2, width, generator=generator, device=DEVICE) for n in (queries, keys, keys))
    if kind == "sharp":
        query *= 6
    else:  # one key takes most of every row's weight, as a trained model's attention sinks do
        query[..., 0] += 6
        key[:, {"first": 0, "middle": keys // 3}[kind], :, 0] = 1.6 * width**0.5
    return query.to(dtype), key.to(dtype), value.to(dtype)


@pytest.mark.parametrize("kind", ["sharp", "first", "middle"])
@pytest.mark.parametrize(("width", "dtype"), [(64, torch.float16), *([(128, HALF), (256, HALF)] if GPU else [])])
@pytest.mark.parametrize("backend", KERNELS)
def test_peaked_scores_err_as_correctly_rounded_probabilities_do(backend, width, dtype, kind):
    queries = 16 if backend == "split_k" or not GPU else 512
    query, key, value = peaked(kind, queries, 2048 if GPU else 320, width, dtype)
    weights = weights_of(query, key, causal=True)
    totals = weights.sum(-1, keepdim=True)
    exact, rounded = weighted(weights, totals, value), weighted(weights.to(dtype).double(), totals, value)
    mask = attn.bias.LowerTriangularFromBottomRightMask()
    out = attn.memory_efficient_attention(query, key, value, mask, op=backend)
    assert rms(out - exact) < 1.1 * rms(rounded.to(dtype) - exact)


def of_one_sign(*shape):
    return torch.randn(shape, dtype=torch.float16, device=DEVICE) + 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "batch", "queries"),
    [(each, 1, 130) for each in BACKENDS] + [(DECODER, 1, 1), (DECODER, 264, 1), (DECODER, 264, 17)],
)
def test_a_million_values_of_one_sign(backend, batch, queries):
    """A large batch leaves a decoding block whole sequences."""
    torch.manual_seed(0)
    query, key, value = (
        of_one_sign(1, queries, 1, 64) - 3,
        of_one_sign(1, 1 << 20, 1, 64) - 3,
        of_one_sign(1, 1 << 20, 1, 64),
    )
    weights = weights_of(query[:, :4], key, causal=False)
    exact = weighted(weights, weights.sum(-1, keepdim=True), value)
    out = attn.memory_efficient_attention(*(x.expand(batch, -1, -1, -1) for x in (query, key, value)), op=backend)
    assert rms(out[:, :4] - exact) < 5e-4 * rms(exact)  # rounding the result alone costs 2e-4


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [each for each in KERNELS if each.endswith("tiled")])
def test_a_million_gradients_of_one_sign(backend):
    torch.manual_seed(0)
    query, key = of_one_sign(1, 1 << 20, 1, 64) - 3, of_one_sign(1, 128, 1, 64) - 3
    value, dout = of_one_sign(1, 128, 1, 64).requires_grad_(), of_one_sign(*query.shape)
    attn.memory_efficient_attention(query, key, value, op=backend).backward(dout)
    weights = weights_of(query, key, causal=False)
    exact = weighted((weights / weights.sum(-1, keepdim=True)).mT, 1, dout)
    assert rms(value.grad - exact) < 5e-4 * rms(exact)
