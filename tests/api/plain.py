"""What the API's tests compare with: attention in a few lines that transforms can see through."""

import contextlib

import pytest
import torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def plain_attention(query, key, value, bias=None, sinks=None):
    """(out, lse) of [B, M, H, K] tensors."""
    repeats = query.shape[2] // key.shape[2]
    key, value = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2)
    scores = torch.einsum("bqhk,bnhk->bhqn", query, key) * query.shape[-1] ** -0.5
    if bias is not None:
        scores = scores + bias
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks[:, None])
    return torch.einsum("bhqn,bnhk->bqhk", (scores - lse[..., None]).exp(), value), lse


def normal(*shape, device="cpu", dtype=None, grad=False):
    """float64 on a CPU. On a GPU bfloat16, which the fast kernels take."""
    dtype = dtype or (torch.bfloat16 if device.startswith("cuda") else torch.float64)
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=grad)


def qkv(*shape, **options):
    return [normal(*(shape or (2, 16, 2, 64)), **options) for _ in range(3)]


def loss_of(results):
    """Depends on every element of every result, each differently."""
    results = [results] if isinstance(results, torch.Tensor) else results
    return sum(result.double().sin().sum() for result in results)


def with_gradients(function, *inputs):
    results = function(*inputs)
    return results, torch.autograd.grad(loss_of(results), inputs)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_close(actual, expected):
    """Within rounding, for results of different kernels or of sums whose order varies."""
    if isinstance(actual, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
        return
    tolerance = {torch.float64: 1e-10, torch.float32: 1e-4}.get(actual.dtype, 5e-2)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False)
