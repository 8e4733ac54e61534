"""A launch that goes straight to a compiled kernel gets the one that Triton would have chosen."""

import random
from unittest import mock

import pytest
import torch

import attn
from attn.cache import Rope, _run, write_kv
from tests.backends.triton_compile import compile_for

triton = pytest.importorskip("triton")


class StandIn:
    """For a compiled kernel. It knows what Triton specialised it on."""

    launches = 0

    def __init__(self, function, *arguments, grid, warmup, **options):
        binder = function.create_binder()[-1]
        self.specialisation = lambda *given: binder(*given, **options)[1]
        self.expected = self.specialisation(*arguments)

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments):
        assert self.specialisation(*arguments) == self.expected
        StandIn.launches += 1


def step(chance, op):
    def anywhere(rows, heads):
        width, skipped = 32 + chance.choice([0, 0, 0, 16]), chance.choice([0, 0, 0, 0, 8, 1])
        return torch.zeros(skipped + 2 * rows * heads * width).half()[skipped:].view(2, rows, heads, width)[..., :32]

    queries, keys = 1 if op == "split_k" else chance.randint(17, 32), chance.randint(257, 290)
    query, key, value = anywhere(queries, 4), anywhere(keys, 2), anywhere(keys, 2)
    if op == "write":
        slots = torch.arange(2 * queries + 1)[chance.randrange(2) :][: 2 * queries]
        rope = Rope(torch.ones(16), magnitude=chance.choice([1.0, 2.0]))
        write_kv(anywhere(queries, 2), anywhere(queries, 2), key, value, slots, query=query, rope=rope, positions=slots)
        return
    mask = attn.bias.LocalAttentionFromBottomRightMask(chance.randint(256, 273), 1) + torch.zeros(queries, keys)
    query.requires_grad_(op == "triton_tiled")
    out = attn.memory_efficient_attention(query, key, value, mask, scale=chance.choice([1, 0.5]), op=op)
    if out.requires_grad:
        out.backward(anywhere(queries, 4))


def steps(target, op):
    _run.has_kernel = lambda device: True  # this process ends with the test
    chance = random.Random(0)
    with mock.patch.object(triton.JITFunction, "run", lambda *given, **options: StandIn(*given, **options)):
        for _ in range(150):
            step(chance, op)
    assert StandIn.launches > 30, StandIn.launches
    return []


@pytest.mark.parametrize("op", ["triton_tiled", "split_k", "write"])
def test_whatever_the_lengths_strides_and_addresses(op):
    assert compile_for("sm_80", steps, op) == []
