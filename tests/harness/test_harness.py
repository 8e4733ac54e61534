"""The oracle agrees with PyTorch, and the checker catches what it is there to catch."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import attn
from attn.core.prepared import CACHE
from attn.ops import preparing
from tests.harness import Case, assert_accurate, check, make_inputs, oracle, run
from tests.harness.catalogue import CAUSAL
from tests.harness.checker import poison_freed_memory


def test_oracle_agrees_with_sdpa():
    case = CAUSAL.but(keys=50, batch=2, heads=4, kv_heads=2, dtype=torch.float64)
    inputs = make_inputs(case)
    answer = oracle.solve(case, inputs, torch.float64).values
    leaves = [tensor.requires_grad_() for tensor in (inputs.query, inputs.key, inputs.value)]
    heads_first = [leaf.transpose(1, 2) for leaf in leaves]
    out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    expected = [out.transpose(1, 2), *torch.autograd.grad(out, leaves, inputs.dout.transpose(1, 2))]
    torch.testing.assert_close([answer[name] for name in ("out", "dquery", "dkey", "dvalue")], expected)


@pytest.mark.parametrize("name", ["out", "lse", "dquery", "dkey", "dvalue"])
@pytest.mark.parametrize(
    ("dtype", "mistake"),
    [(torch.bfloat16, {"left": 99}), (torch.float16, {"scale": 0.126}), (torch.float32, {"scale": 0.125005})],
)
def test_small_mistakes_fail(dtype, mistake, name):
    case = Case(queries=150, left=100, right=0, dtype=dtype)
    with pytest.raises(AssertionError, match=rf"{name}: \d+ wrong"):
        assert_accurate({name: run(case.but(**mistake), "reference")[name]}, case, make_inputs(case))


def test_unwritten_results_fail():
    prepare = preparing.prepare_backward
    idle = mock.patch.object(preparing, "prepare_backward", lambda key: replace(prepare(key), launch=lambda *_: None))
    with idle, mock.patch.dict(CACHE, clear=True), pytest.raises(AssertionError, match=r"dkey: .* 5120 NaN"):
        check(Case(), "reference")


def test_backend_that_did_not_run_fails():
    case = Case(gradients=())
    results = attn.memory_efficient_attention(*[make_inputs(case).query] * 3, op="reference", return_lse=True)
    with pytest.raises(AssertionError, match="reference"):
        run(case, "reference", attend=lambda **keywords: results)


@pytest.mark.gpu
def test_poison_reaches_small_and_large_blocks_and_reserves_no_more():
    torch.cuda.empty_cache()
    sizes = [1000, 300_000, 1 << 20, 1 << 20, 1 << 20, 5 << 20, 40 << 20]
    freed = [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in sizes]
    freed.clear()
    reserved = torch.cuda.memory_reserved()
    for _ in range(20):
        poison_freed_memory()
    assert torch.cuda.memory_reserved() <= reserved + (4 << 20)
    fresh = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
    assert all((block.cpu() == 0xFF).all() for block in fresh)
