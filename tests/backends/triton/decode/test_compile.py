"""The kernels that real launches pick, compiled for NVIDIA targets. ATTN_COMPILE_ALL=1 tries far more."""

import os

import pytest
import torch

from tests.backends.descriptors import garbled_products
from tests.backends.triton.decode.launches import Variant, decoding, forward_passes, with_and_without_fp8_hardware
from tests.backends.triton_compile import SHARED_MEMORY, compile_for

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

RECIPE = Variant(formats=("int8", "fp8_e4m3"), paged=True)
LATENT = Variant(576, heads_per_kv_head=16)
QUICK = {"sm_86": [RECIPE], "sm_90": [LATENT]}
ALL = [
    RECIPE,
    LATENT,
    Variant(formats=("int4", "int4"), groups=1),
    Variant(formats=("int4", "int4"), groups=4, dtype=torch.float16),
    Variant(formats=("int8", "fp8_e4m3"), groups=1, queries=16),
    Variant(formats=("int8", "int4"), groups=1, queries=16),
    Variant(64, heads_per_kv_head=8, paged=True),
    Variant(256, queries=16, paged=True),
    Variant(512),
    Variant(512, formats=("int8", "fp8_e4m3")),
    Variant(256, dtype=torch.float32),
    LATENT._replace(heads_per_kv_head=128, paged=True),
]
EVERYTHING = os.environ.get("ATTN_COMPILE_ALL") == "1"


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90", "sm_100", "sm_120"] if EVERYTHING else QUICK)
def test_kernels_fit_the_target_and_fetch_ahead(target):
    for kernel in compile_for(target, forward_passes, ALL if EVERYTHING else QUICK[target]):
        assert kernel.shared <= SHARED_MEMORY[target], kernel
        assert target != "sm_90" or not garbled_products(kernel.cubin), kernel
        if target in ("sm_80", "sm_86"):
            assert "e4m3" not in kernel.assembly, f"FP8 hardware in {kernel}"
        if kernel.name == "split_kernel" and "float32" not in kernel.label:
            assert kernel.spilled <= 320, kernel
            assert "mma" in kernel.assembly, kernel
            assert "cp.async.cg" in kernel.assembly, f"no pipelined 16-byte loads in {kernel}"
            assert "ld.shared.b8" not in kernel.assembly, f"codes are read one by one in {kernel}"


def test_hopper_converts_fp8_in_hardware_unless_the_benchmark_forbids_it():
    kernels = compile_for("sm_90", with_and_without_fp8_hardware, RECIPE)
    assert ["e4m3" in kernel.assembly for kernel in kernels if kernel.name == "split_kernel"] == [True, False]


def test_decoding_from_length_1_to_4000_compiles_four_kernels_and_none_after_warm_up():
    """The cache grows by a token a step. Lengths that change on the device alone never reach the compiler."""
    kernels = compile_for("sm_90", decoding, 4000, (1, 3, 16, 64))
    warm = {kernel.key for kernel in kernels if kernel.label == "warm-up"}
    later = [kernel.key for kernel in kernels if kernel.label == "decoding"]
    assert len(warm) == 4  # the splits, two shapes of their combine, and the check of the tables
    assert len(later) >= 4000
    assert set(later) == warm
