"""FlashAttention's rules written out, one sequence at a time and in float64."""

import itertools
import math

import torch
from torch.testing import assert_close

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32


def randn(*shape, grad=False):
    return torch.randn(shape, device=DEVICE, dtype=DTYPE, requires_grad=grad)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def starts(lengths):
    return ints([0, *itertools.accumulate(lengths)])


def close(ours, exact, tolerance=2e-2 if DEVICE == "cuda" else 2e-5):
    assert_close(ours, exact, atol=tolerance, rtol=tolerance, check_dtype=False)


def with_gradients(out, leaves):
    weights = torch.arange(out.numel(), device=out.device).view(out.shape).double().sin()
    return out, *torch.autograd.grad((out * weights).sum(), leaves)


def one_sequence(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    attention_chunk=0, qv=None, s_aux=None,
):  # fmt: skip
    """Takes [rows, heads, K], and returns the output and the LSE, [heads, rows]."""
    q, (k, v) = q.double(), (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores, features = torch.einsum("ihd,jhd->hij", q, k), q.shape[-1]
    if qv is not None:
        scores, features = scores + torch.einsum("ihd,jhd->hij", qv.double(), v), features + v.shape[-1]
    scores = scores * (features**-0.5 if softmax_scale is None else softmax_scale)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    i, j = torch.arange(len(q), device=q.device)[:, None] + len(k) - len(q), torch.arange(len(k), device=q.device)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * (i - j).abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    seen = ((j >= i - left) | (left < 0)) & ((j <= i + right) | (right < 0))
    if attention_chunk:
        seen &= j // attention_chunk == i // attention_chunk
    weights = scores.exp() * seen
    total = weights.sum(-1) + (0 if s_aux is None else s_aux.exp()[:, None])
    return torch.einsum("hij,jhd->ihd", weights / total.clamp(min=1e-100)[..., None], v), total.detach().log()


def each_sequence(qs, ks, vs, join=torch.stack, qvs=None, alibi_slopes=None, **options):
    results = []
    for place, tensors in enumerate(zip(qs, ks, vs, strict=True)):
        slopes = alibi_slopes[place] if alibi_slopes is not None and alibi_slopes.ndim == 2 else alibi_slopes
        results.append(one_sequence(*tensors, qv=None if qvs is None else qvs[place], alibi_slopes=slopes, **options))
    outs, lses = zip(*results, strict=True)
    return join(outs), torch.stack(lses) if join is torch.stack else torch.cat(lses, 1)


def turned(x, cos, sin, positions, interleaved):
    """`x` is [rows, heads, K]."""
    out, pairs = x.double().clone(), cos.shape[1]
    for m in range(pairs):
        first, second = (2 * m, 2 * m + 1) if interleaved else (m, m + pairs)
        a, b, c, s = x[..., first].double(), x[..., second].double(), cos[positions, m, None], sin[positions, m, None]
        out[..., first], out[..., second] = a * c - b * s, a * s + b * c
    return out


def poisoned(*shape):
    return torch.full(shape, math.nan, device=DEVICE, dtype=DTYPE)
