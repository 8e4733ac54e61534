"""Tensors that torch has marked as negated, or as zero, without writing those values to memory."""

import functools

import pytest
import torch

import attn
from tests.harness import DEVICE, Case, arguments, make_inputs, on_backends, route

CASES = {"plain": Case(queries=20, gradients=("query", "key", "value"))}
INFERENCE = CASES["plain"].but(gradients=())


def lazily(tensor):
    return torch._neg_view(-tensor)


def lazy_zeros(like):
    return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)


def attend(case, backend, **changes):
    taken = route(case, backend)
    leaves, keywords = arguments(taken.case, make_inputs(case))
    keywords |= {name: change(keywords[name]) for name, change in changes.items()}
    return attn.memory_efficient_attention(**keywords, op=taken.op, return_lse=True), list(leaves.values())


@pytest.mark.parametrize("name", ["query", "key", "value"])
@on_backends(INFERENCE)
def test_a_negated_input(case, backend, name):
    expected, _ = attend(case, backend)  # which also leaves a plan for the next call to find
    torch.testing.assert_close(attend(case, backend, **{name: lazily})[0], expected)


@on_backends(INFERENCE, but="cuda_tiled")  # torch writes one zero and broadcasts it, and TMA takes no such strides
def test_a_zero_input(case, backend):
    expected, _ = attend(case, backend, query=torch.zeros_like)
    torch.testing.assert_close(attend(case, backend, query=lazy_zeros)[0], expected)


def test_a_zero_input_finds_a_backend_that_reads_it():
    inputs = make_inputs(INFERENCE)
    attention = functools.partial(attn.memory_efficient_attention, key=inputs.key, value=inputs.value)
    expected = attention(torch.zeros_like(inputs.query))
    torch.testing.assert_close(attention(lazy_zeros(inputs.query)), expected)


@on_backends(INFERENCE)
def test_negated_lengths(case, backend):
    def mask_of(lengths):
        return lambda _: attn.bias.SequenceMask(key_lengths=lengths)

    lengths = torch.full((case.batch,), 7, dtype=torch.int32, device=DEVICE)
    expected, _ = attend(case, backend, attn_bias=mask_of(lengths))
    torch.testing.assert_close(attend(case, backend, attn_bias=mask_of(lazily(lengths)))[0], expected)


@pytest.mark.parametrize("change", [lazily, lazy_zeros])
def test_out_is_refused(change):
    query = torch.ones(1, 4, 2, 8)
    with pytest.raises(ValueError, match="out must hold its own values"):
        attn.memory_efficient_attention(query, query, query, out=change(query))


@pytest.mark.parametrize("which", [0, 1], ids=["out", "lse"])
@on_backends(CASES)
def test_upstream_gradients(case, backend, which):
    results, leaves = attend(case, backend)
    if not leaves:
        pytest.skip("has no backward pass")

    def gradients(change):
        upstream = [torch.ones_like(result) for result in results]
        upstream[which] = change(upstream[which])
        return torch.autograd.grad(results, leaves, upstream, retain_graph=True)

    torch.testing.assert_close(gradients(lazily), gradients(torch.clone))
    torch.testing.assert_close(gradients(lazy_zeros), gradients(torch.zeros_like))


@pytest.mark.parametrize("which", [0, 1], ids=["out", "lse"])
@on_backends(CASES)
def test_negated_saved_results(case, backend, which):
    if (op := route(case, backend).backward) != backend:
        pytest.skip("has no backward pass")
    inputs = make_inputs(case)
    tensors = inputs.query, inputs.key, inputs.value
    saved = list(attn.memory_efficient_attention_forward_requires_grad(*tensors, op=op))
    expected = attn.memory_efficient_attention_backward(inputs.dout, *saved, *tensors, op=op)
    saved[which] = lazily(saved[which])
    torch.testing.assert_close(attn.memory_efficient_attention_backward(inputs.dout, *saved, *tensors, op=op), expected)
