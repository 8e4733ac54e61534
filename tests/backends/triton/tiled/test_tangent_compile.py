"""The tangent kernel, compiled for each target. ATTN_COMPILE_ALL=1 tries far more."""

import os

import pytest
import torch

from attn.core.problem import Outputs, Tangents
from tests.backends.descriptors import garbled_products
from tests.backends.triton.tiled.launches import Variant, passes
from tests.backends.triton_compile import SHARED_MEMORY, TENSOR_MEMORY_COLUMNS, compile_for, has_tuned_compiler

pytest.importorskip("triton")

EVERYTHING = "gqa packed paged bias32 keep scores dropout"
QUICK = {"sm_90": [Variant(128)], "sm_86": [Variant(64, features=EVERYTHING)], "gfx942": [Variant(128)]}
ALL = [
    Variant(head_dim, dtype, features)
    for dtype in (torch.bfloat16, torch.float32)
    for head_dim in (64, 128, 256, 512)
    for features in ("", "bias", EVERYTHING)
]


def tangent_passes(target, variants):
    from attn.backends.triton.tiled.tangent import compute_tangents

    for variant in variants:
        problem, saved, _, _ = passes(variant)
        tangents = Tangents(*problem[:3], problem.mask.bias, problem.sinks, None)
        arguments = problem, saved, tangents, Outputs(saved.out, saved.lse)
        yield str(variant), lambda arguments=arguments: compute_tangents(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("target", QUICK)
def test_the_kernel_fits_the_target(target):
    variants = ALL if os.environ.get("ATTN_COMPILE_ALL") == "1" else QUICK[target]
    kernels = compile_for(target, tangent_passes, variants)
    assert len(kernels) == len(variants)
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[target] and kernel.tensor_memory <= TENSOR_MEMORY_COLUMNS, kernel
        if target == "sm_90":
            assert "wgmma.mma_async" in kernel.assembly and not garbled_products(kernel.cubin), kernel
        if target == "sm_90" and kernel.label in ("64 bfloat16", "128 bfloat16") and has_tuned_compiler():
            assert kernel.spilled == 0 and "cp.async.cg" in kernel.assembly, kernel
