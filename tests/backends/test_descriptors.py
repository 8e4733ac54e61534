"""Tiles of two formats at one address of shared memory, which ptxas 12.8 miscompiles unless it is steered round."""

import os
from unittest import mock

import pytest
import torch

from attn.backends.triton.tiled import TILED
from tests.backends.descriptors import garbled_products
from tests.backends.triton.tiled.launches import Variant, passes
from tests.backends.triton_compile import compile_for, has_tuned_compiler, run_on
from tests.harness import Case, check
from tests.harness.recipes import by, check_recipe

hopper = pytest.importorskip("attn.backends.triton.common.hopper")

# Unaligned rows and float32 pass through registers, so K's buffer is free again when V needs one.
NARROW_VALUES = Variant(64, features="unaligned", value_dim=16)


def forward_passes(target, variants, mended):
    for variant in variants:
        with mock.patch.object(hopper, "with_plain_descriptors", hopper.with_plain_descriptors if mended else str):
            yield str(variant), lambda variant=variant: run_on(TILED, *passes(variant)[:2])


@pytest.mark.slow
def test_no_descriptor_is_garbled():
    for kernel in compile_for("sm_90", forward_passes, [NARROW_VALUES, Variant(64, torch.float32, value_dim=2)], True):
        assert "wgmma" in kernel.assembly
        assert not garbled_products(kernel.cubin), kernel


@pytest.mark.slow
@pytest.mark.skipif(not has_tuned_compiler(), reason="a later Triton may ship a sound ptxas")
def test_left_alone_they_are():
    (kernel,) = compile_for("sm_90", forward_passes, [NARROW_VALUES], False)
    assert garbled_products(kernel.cubin)


def with_debugging_settings(target, cache):
    settings = {"TRITON_CACHE_DIR": cache, "TRITON_OVERRIDE_DIR": cache}
    os.environ.update(settings, TRITON_STORE_BINARY_ONLY="1", TRITON_KERNEL_OVERRIDE="1")  # of this fork alone
    yield from forward_passes(target, [NARROW_VALUES], True)


@pytest.mark.slow
def test_no_debugging_setting_defeats_the_mend(tmp_path):
    (kernel,) = compile_for("sm_90", with_debugging_settings, str(tmp_path))
    assert not garbled_products(kernel.cubin)


def test_only_an_address_with_two_formats_is_touched():
    wide, narrow = 0x40000040 << 32, (0xC0000010 << 32) - (1 << 64)
    alone = f"bfe.u32 %r2, %r1, 4, 14;\ncvt.u64.u32 %rd1, %r2;\nadd.s64 %rd2, %rd1, {wide + 2};\n"
    pointer = f"add.s64 %rd8, %rd7, {wide};\nadd.s64 %rd9, %rd7, {narrow};\n"
    assert hopper.with_plain_descriptors(alone + pointer) == alone + pointer

    mended = hopper.with_plain_descriptors(f"{alone}or.b64 %rd3, %rd1, {narrow + 32};\n{pointer}")
    assert f"add.s32 lower, lower, 2; mov.b64 %rd2, {{lower, {0x40000040}}};" in mended
    assert f"or.b32 lower, lower, 32; mov.b64 %rd3, {{lower, {0xC0000010}}};" in mended
    assert mended.endswith(pointer)


CAUSAL = Case(queries=195, right=0, heads=1)
CASES = {
    "float32": CAUSAL.but(value_dim=2, dtype=torch.float32),
    "unaligned": CAUSAL.but(value_dim=30, strides="unaligned"),
    "bias": CAUSAL.but(head_dim=128, value_dim=32, strides="unaligned", bias="qk", p=0.1),
    "narrow_keys": CAUSAL.but(head_dim=24, value_dim=72, strides="unaligned", keep="qk"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_results(name):
    check(CASES[name], "triton_tiled")


@pytest.mark.gpu
def test_results_of_64_rows_on_mixed_codes():
    case = Case(queries=(16, 9), keys=(700, 90), heads=8, kv_heads=2, head_dim=128, right=0, cache="padded")
    check_recipe(case.but(gradients=()), by("int8"), by("int4"), "split_k")
