"""Block masks, score functions and tensor masks in the Triton kernels: what they compile to, and what they skip."""

import math
import os
import re

import pytest
import torch

import attn
from attn.core.prepared import CACHE
from tests.backends.descriptors import garbled_products
from tests.backends.triton_compile import SHARED_MEMORY, compile_for
from tests.harness import Case, arguments, check, make_inputs, run

pytest.importorskip("triton")

PLAIN = Case(queries=256, batch=2, heads=4, kv_heads=2, head_dim=128)
TABLE = "s * gain[h] + table[h, i - j] + torch.sin(by_key[b, j]) + (i // 7 ^ j) % 3"
BOTH_MASKS = PLAIN.but(rule="i >= j", blocks="bhqk", block_size=(24, 100))
DECODE = BOTH_MASKS.but(queries=1, keys=512, cache="paged", score_mod=TABLE, gradients=())
CASES = {
    "sm_90": [PLAIN.but(rule="i >= j", score_mod="s + table[h, i - j]", head_dim=64)],
    "sm_80": [DECODE, PLAIN.but(keep="bqk", score_mod="torch.tanh(s)", head_dim=32, gradients=())],
    "gfx942": [BOTH_MASKS.but(score_mod=TABLE, head_dim=32, gradients=())],
}
if os.environ.get("ATTN_COMPILE_ALL") == "1":
    FEATURES = [PLAIN.but(rule="i >= j"), PLAIN.but(keep="bk", bias="bk"), BOTH_MASKS.but(score_mod=TABLE, bias="hqk")]
    EVERY = [DECODE, *(case.but(head_dim=dim) for case in FEATURES for dim in (64, 128, 256, 512))]
    CASES = dict.fromkeys([*CASES, "sm_86"], EVERY)
SPILL_LIMIT = 1024  # bytes for each thread


def launches(target, cases):
    from attn.backends.triton.common import tile_lists

    def launch(case):
        leaves, keywords = arguments(case, make_inputs(case, "cpu"))
        out = attn.memory_efficient_attention(**keywords, op="split_k" if case.queries == 1 else "triton_tiled")
        if leaves:
            out.backward(torch.empty_like(out))

    tile_lists.MANY_SCORES = 0  # this process ends with them
    for case in cases:
        yield repr(case), lambda case=case: launch(case)


@pytest.mark.slow
@pytest.mark.parametrize("target", CASES)
def test_kernels_fit_the_target(target):
    for kernel in compile_for(target, launches, CASES[target]):
        assert kernel.shared <= SHARED_MEMORY[target], kernel
        assert kernel.spilled <= SPILL_LIMIT, kernel
        assert target != "sm_90" or not garbled_products(kernel.cubin), kernel
        if target != "gfx942" and re.fullmatch("(output|dq|dkv|split)_kernel", kernel.name):
            assert "cp.async.cg" in kernel.assembly, f"no pipelined 16-byte loads in {kernel}"


def test_only_a_new_function_compiles_a_kernel():
    base = DECODE.but(rule=None, blocks=None, cache=None, keys=100, score_mod="s * gain[h] + 0.25 * (j < 40)")
    cases = [base, base.but(keys=77, heads=8, kv_heads=4, seed=1), base.but(score_mod="s * gain[h] - 0.25 * (j < 40)")]
    first, second, third = (each.key for each in compile_for("sm_90", launches, cases) if each.name == "split_kernel")
    assert first == second != third


@pytest.mark.parametrize("keep", ["bk", "hqk"])
def test_blocks_that_a_bool_tensor_hides_are_never_read(keep, monkeypatch):
    monkeypatch.setattr("attn.backends.triton.common.tile_lists.MANY_SCORES", 0)
    CACHE.clear()
    case = Case(queries=3, keys=200, keep=keep, head_dim=16, batch=1 + ("b" in keep), heads=1 + ("h" in keep))
    inputs = make_inputs(case)
    inputs.keep[..., :140] = False
    inputs.keep[-1, -1, :, 128:192] = True
    try:
        expected = check(case, "triton_tiled", inputs)
        for cache in (inputs.key, inputs.value):
            cache[:, :128] = math.nan
        torch.testing.assert_close(run(case, "triton_tiled", inputs), expected)
    finally:
        CACHE.clear()
