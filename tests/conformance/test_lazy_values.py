"""Tensors that torch has marked as negated, or as zero, without writing those values to memory."""

import pytest
import torch

import attn
from tests.harness import Case, arguments, make_inputs, on_backends, route

CASES = {"plain": Case(queries=20, gradients=("query", "key", "value"))}


def lazily(tensor):
    return torch._neg_view(-tensor)


def attend(case, backend, **changes):
    taken = route(case, backend)
    leaves, keywords = arguments(taken.case, make_inputs(case))
    keywords |= {name: change(keywords[name]) for name, change in changes.items()}
    return attn.memory_efficient_attention(**keywords, op=taken.op, return_lse=True), list(leaves.values())


@pytest.mark.parametrize("name", ["query", "key", "value"])
@on_backends({name: case.but(gradients=()) for name, case in CASES.items()})
def test_a_negated_input(case, backend, name):
    expected, _ = attend(case, backend)  # which also leaves a plan for the next call to find
    torch.testing.assert_close(attend(case, backend, **{name: lazily})[0], expected)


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

    def lazy_zeros(like):
        return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)

    torch.testing.assert_close(gradients(lazily), gradients(torch.clone))
    torch.testing.assert_close(gradients(lazy_zeros), gradients(torch.zeros_like))
