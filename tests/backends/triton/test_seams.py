"""Block masks, score functions and tensor masks in the Triton kernels: what they compile to, and what they skip."""

import math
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
    "sm_90": [PLAIN.but(rule="i >= j"), PLAIN.but(score_mod=TABLE, head_dim=64), DECODE],
    "sm_80": [BOTH_MASKS.but(score_mod=TABLE, head_dim=32, bias="hqk")],
    "gfx942": [BOTH_MASKS.but(score_mod=TABLE, head_dim=32, keep="bqk")],
}
SPILL_LIMIT = 1024  # bytes for each thread


def launches(target, cases):
    from attn.backends.triton.common import tile_lists

    def launch(case):
        leaves, keywords = arguments(case, make_inputs(case, "cpu"))
        out = attn.memory_efficient_attention(**keywords, op="triton_tiled" if leaves else "split_k")
        if leaves:
            out.backward(torch.empty_like(out))

    tile_lists.MANY_SCORES = 0  # this process ends with them
    for case in cases:
        yield repr(case), lambda case=case: launch(case)


@pytest.mark.parametrize("target", CASES)
def test_kernels_fit_the_target(target):
    for kernel in compile_for(target, launches, CASES[target]):
        assert kernel.shared <= SHARED_MEMORY[target], kernel
        assert kernel.spilled <= SPILL_LIMIT, kernel
        assert target != "sm_90" or not garbled_products(kernel.cubin), kernel
        if target == "sm_90" and re.fullmatch("(output|dq|dkv|split)_kernel", kernel.name):
            assert "cp.async.cg" in kernel.assembly, f"no pipelined 16-byte loads in {kernel}"


def test_only_a_new_function_compiles_a_kernel():
    base = DECODE.but(rule=None, blocks=None, cache=None, keys=100, score_mod="s * gain[h] + 0.25 * (j < 40)")
    cases = [base, base.but(keys=77, heads=8, kv_heads=4, seed=1), base.but(score_mod="s * gain[h] - 0.25 * (j < 40)")]
    first, second, third = (each.key for each in compile_for("sm_90", launches, cases) if each.name == "split_kernel")
    assert first == second != third


@pytest.mark.parametrize("keep", ["bk", "bqk", "hqk"])
def test_blocks_that_a_bool_tensor_hides_are_never_read(keep, monkeypatch):
    monkeypatch.setattr("attn.backends.triton.common.tile_lists.MANY_SCORES", 0)
    CACHE.clear()
    case = Case(
        queries=70 if keep == "bqk" else 3,
        keys=266,
        keep=keep,
        head_dim=16,
        **{"heads": 2} if "h" in keep else {"batch": 2, "heads": 1},
    )
    inputs = make_inputs(case)
    inputs.keep[..., :140] = False
    inputs.keep[-1, -1, :, 128:256] = True
    try:
        expected = check(case, "triton_tiled", inputs)
        for cache in (inputs.key, inputs.value):
            cache[:, :128] = math.nan
        torch.testing.assert_close(run(case, "triton_tiled", inputs), expected)
    finally:
        CACHE.clear()
