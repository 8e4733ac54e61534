"""The kernels that real launches pick, compiled for NVIDIA targets. ATTN_COMPILE_ALL=1 tries far more."""

import os

import pytest
import torch

from tests.backends.split_k.launches import Variant, forward_passes
from tests.backends.triton_compile import SHARED_MEMORY, compile_for

pytest.importorskip("triton")

RECIPE = Variant(formats=("int8", "fp8_e4m3"), paged=True)
LATENT = Variant(576, heads_per_kv_head=16)
QUICK = {"sm_86": [RECIPE], "sm_90": [LATENT]}
ALL = [
    RECIPE,
    LATENT,
    Variant(formats=("int4", "int4"), groups=1),
    Variant(formats=("int4", "int4"), groups=4, dtype=torch.float16),
    Variant(formats=("int8", "fp8_e4m3"), groups=1, queries=16),
    Variant(64, heads_per_kv_head=8, paged=True),
    Variant(256, queries=16, paged=True),
    Variant(512),
    Variant(256, dtype=torch.float32),
    LATENT._replace(heads_per_kv_head=128, paged=True),
]
EVERYTHING = os.environ.get("ATTN_COMPILE_ALL") == "1"


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90", "sm_100", "sm_120"] if EVERYTHING else QUICK)
def test_kernels_fit_the_target_and_fetch_ahead(target):
    for kernel in compile_for(target, forward_passes, ALL if EVERYTHING else QUICK[target]):
        assert kernel.shared <= SHARED_MEMORY[target], kernel
        assert "e4m3" not in kernel.assembly, f"FP8 hardware in {kernel}"
        if kernel.name == "pieces_kernel" and "float32" not in kernel.label:
            assert kernel.spilled <= 320, kernel
            assert "mma" in kernel.assembly, kernel
            assert "cp.async.cg" in kernel.assembly, f"no pipelined 16-byte loads in {kernel}"
            assert "ld.shared.b8" not in kernel.assembly, f"codes are read one by one in {kernel}"


def test_lengths_and_batch_sizes_share_kernels():
    lengths = (1, 2, 16, 17, 255, 256, 257, 1000, 4000)
    variants = [Variant(keys=keys, batch=batch) for keys in lengths for batch in (1, 3)]
    assert len({kernel.key for kernel in compile_for("sm_90", forward_passes, variants)}) == 2
