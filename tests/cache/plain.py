"""The rules, written the slow and obvious way in float64 on the CPU."""

import contextlib

import pytest
import torch

from attn.core.lost_writes import raise_pending


def random(*shape, dtype=torch.float32, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def turned(rows, positions, frequencies, interleaved=False, first_feature=0, magnitude=1.0):
    """RoPE on [tokens, ..., features], as a product of complex numbers."""
    rows, pairs = rows.cpu().double().clone(), torch.arange(len(frequencies))
    real = first_feature + (2 * pairs if interleaved else pairs)
    imaginary = real + (1 if interleaved else len(pairs))
    for row, position in zip(rows, torch.as_tensor(positions).tolist(), strict=True):
        turn = magnitude * torch.exp(1j * position * frequencies.cpu().double())
        points = torch.complex(row[..., real], row[..., imaginary]) * turn
        row[..., real], row[..., imaginary] = points.real, points.imag
    return rows


def attention(query, key, value, visible=None):
    """One sequence, [tokens, heads, features]. By default it is causal from the bottom right."""
    query, key, value = (x.cpu().double() for x in (query, key, value))
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if visible is None:
        visible = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    scores = torch.einsum("qhd,khd->hqk", query, key) * query.shape[-1] ** -0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


def assert_near(actual, expected, tolerance=None):
    """By default, within the rounding of `actual`'s dtype and of float32 angles."""
    tolerance = max(torch.finfo(actual.dtype).eps, 2e-5) if tolerance is None else tolerance
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), atol=tolerance, rtol=tolerance)


def synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextlib.contextmanager
def lost(message):
    """The block raises, or has a kernel that leaves a note."""
    with pytest.raises(ValueError, match=message):
        yield
        synchronize()
        raise_pending()
