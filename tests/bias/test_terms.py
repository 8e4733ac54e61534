"""Terms that are each linear in the length stay so when they are combined."""

import itertools
import pickle

import pytest
import torch

import attn
from attn.bias import LowerTriangularMask, SequenceMask
from attn.bias._lower import lower
from tests.harness import BACKENDS, DEVICE

B, H, M, N = 2, 3, 20, 24
SHAPES = {"rows": (M, 1), "keys": (B, 1, 1, N), "heads": (H, 1, 1), "square": (H, M, N)}


def term(name, dtype, device="cpu"):
    values = torch.randn(SHAPES[name], device=device)
    return values > -1 if dtype is torch.bool else values.to(dtype)


def combined(terms, mask=None):
    mask = mask or SequenceMask()
    for each in terms:
        mask = mask & each if each.dtype is torch.bool else mask + each
    return mask


def summed(terms):
    return sum(torch.where(each, 0, -torch.inf) if each.dtype is torch.bool else each for each in terms)


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("names", list(itertools.permutations(["rows", "keys", "heads", "rows"], 3))[::3], ids="-".join)
def test_no_square_is_made(names, expanded):
    torch.manual_seed(0)
    for dtypes in itertools.product([torch.bool, torch.float32], repeat=3):
        terms = [term(*pair) for pair in zip(names, dtypes, strict=True)]
        mask = combined([each.expand(B, H, M, N) if expanded else each for each in terms])
        for dense in lower(mask, B, M, N, torch.device("cpu")).dense_terms:
            assert dense.untyped_storage().nbytes() <= dense.itemsize * B * H * N
        torch.testing.assert_close(mask.materialize((B, H, M, N)), summed(terms).float().expand(B, H, M, N))


def test_add_bias_keeps_its_terms_apart():
    rows, keys, heads = terms = [term(name, torch.float32) for name in ("rows", "keys", "heads")]
    mask = LowerTriangularMask().add_bias(rows).add_bias(keys).add_bias(heads)
    keys.neg_()
    assert all(dense.numel() <= B * H * N for dense in lower(mask, B, M, N, torch.device("cpu")).dense_terms)
    expected = summed(terms) + LowerTriangularMask().materialize((M, N))
    for each in (mask, pickle.loads(pickle.dumps(mask)), mask.to(torch.float64)):
        torch.testing.assert_close(each.materialize((M, N)).float(), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("names", [("rows", "keys"), ("keys", "square")], ids="-".join)
def test_kernels_add_both_biases(backend, names):
    torch.manual_seed(0)
    inputs = [torch.randn(B, rows, H, 64, device=DEVICE).half() for rows in (M, N, N)]
    terms = [term(name, torch.float32, DEVICE) for name in names]
    results = attn.memory_efficient_attention(*inputs, combined(terms), op=backend, return_lse=True)
    expected = attn.memory_efficient_attention(*inputs, summed(terms), op="reference", return_lse=True)
    torch.testing.assert_close(results, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("learned", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("how", ["eager", "compiled", "torch.func"])
def test_each_bias_gets_its_gradient(how, learned):
    torch.manual_seed(0)
    inputs = [torch.randn(B, rows, H, 16, device=DEVICE) for rows in (M, N, N)]
    terms = [term(name, torch.float32, DEVICE) for name in ("rows", "keys")]

    def loss(join, *terms):
        out, lse = attn.memory_efficient_attention(*inputs, join(terms), return_lse=True)
        return out.square().sum() + lse.square().sum()

    def apart(terms):
        return combined(terms, LowerTriangularMask())

    expected = torch.func.grad(loss, tuple(i + 1 for i in learned))(lambda t: apart([summed(t)]), *terms)
    if how == "torch.func":
        gradients = torch.func.grad(loss, tuple(i + 1 for i in learned))(apart, *terms)
    else:
        leaves = [terms[i].requires_grad_() for i in learned]
        torch.compiler.reset()
        run = torch.compile(loss, backend="aot_eager", fullgraph=True) if how == "compiled" else loss
        gradients = torch.autograd.grad(run(apart, *terms), leaves)
    torch.testing.assert_close(gradients, expected, atol=1e-3, rtol=1e-3)
