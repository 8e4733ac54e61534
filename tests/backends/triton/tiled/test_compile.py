"""The kernels that real launches pick, compiled for each NVIDIA target. ATTN_COMPILE_ALL=1 tries far more."""

import os

import pytest
import torch

from tests.backends.descriptors import garbled_products
from tests.backends.triton.tiled.launches import Variant, both_passes
from tests.backends.triton_compile import SHARED_MEMORY, TENSOR_MEMORY_COLUMNS, compile_for, has_tuned_compiler

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

EVERYTHING = "gqa packed paged bias32 keep scores dropout"
QUICK = {
    "sm_80": [Variant(40, torch.float16)],
    "sm_86": [Variant(256), Variant(128, features="bias32 keep")],
    "sm_89": [Variant(64, torch.float32)],
    "sm_90": [Variant(128), Variant(512), Variant(64, torch.float32), Variant(64, features=EVERYTHING)],
    "sm_100": [Variant(128)],
    "sm_120": [Variant(128, features="gqa packed")],
}
ALL = [
    Variant(head_dim, dtype, features)
    for dtype in (torch.bfloat16, torch.float32)
    for head_dim in (16, 64, 128, 256, 512)
    for features in ("", "bias", "bias32 keep", "unaligned", EVERYTHING)
]
# Bytes for each thread. A few spilled addresses cost little, and a spilled accumulator would exceed these.
SPILL_LIMIT, SPILL_LIMIT_WITH_FEATURES = 320, 1024
# Held to the looser limit, since they accept spills for the sake of larger tiles.
CROWDED = {
    ("sm_90", "512 bfloat16", "dq_kernel"),
    ("sm_90", "512 bfloat16", "dkv_kernel"),
    ("sm_90", "64 float32", "dkv_kernel"),
}
# Triton 3.7 and later do not load its tiles ahead.
UNPIPELINED = ("sm_89", "64 float32", "dkv_kernel")


def attending(kernels):
    return [kernel for kernel in kernels if kernel.name != "bad_rows_kernel"]


@pytest.mark.parametrize("target", QUICK)
def test_kernels_fit_the_target_and_use_its_tensor_cores(target):
    variants = ALL if os.environ.get("ATTN_COMPILE_ALL") == "1" else QUICK[target]
    plain = {str(variant) for variant in variants if not variant.features}
    kernels = attending(compile_for(target, both_passes, variants))

    assert len({kernel.key for kernel in kernels}) == sum(3 + ("bias" in variant.features) for variant in variants)
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[target], kernel
        assert kernel.tensor_memory <= TENSOR_MEMORY_COLUMNS, kernel
        roomy = kernel.label in plain and (target, kernel.label, kernel.name) not in CROWDED
        assert kernel.spilled <= (SPILL_LIMIT if roomy else SPILL_LIMIT_WITH_FEATURES), kernel
        assert {"sm_90": "wgmma.mma_async", "sm_100": "tcgen05.mma"}.get(target, "mma.sync") in kernel.assembly, kernel
        assert target != "sm_90" or not garbled_products(kernel.cubin), kernel
        if kernel.label in plain:
            if has_tuned_compiler() or (target, kernel.label, kernel.name) != UNPIPELINED:
                assert "cp.async.cg" in kernel.assembly, f"no pipelined 16-byte loads in {kernel}"
            assert "ld.global.b16" not in kernel.assembly, f"element-wise loads in {kernel}"


@pytest.mark.parametrize("features", ["", "packed"])
def test_lengths_and_bands_share_kernels(features):
    shapes = [(256, 2, 4), (1, 1, 1), (17, 16, 3), (1000, 3, 16)]
    variants = [
        Variant(128, features=features, length=length, batch=batch, heads=heads, band=band)
        for length, batch, heads in shapes
        for band in ({"right": 0}, {}, {"left": 1, "right": 16, "bottom_right": False, "offset": -1})
    ]
    kernels = attending(compile_for("sm_90", both_passes, variants))
    assert len({kernel.key for kernel in kernels}) == 3
