"""The gather kernels, compiled for GPUs that are not here. ATTN_COMPILE_ALL=1 tries far more."""

import os
from typing import NamedTuple

import pytest
import torch

from attn.core.mask import MaskSpec
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem
from tests.backends.descriptors import garbled_products
from tests.backends.triton_compile import SHARED_MEMORY, compile_for, has_tuned_compiler

pytest.importorskip("triton")


class Variant(NamedTuple):
    heads: int = 128
    head_dim: int = 576
    value_dim: int = 512
    value_in_key: bool = True
    paged: bool = True
    backward: bool = False
    dtype: torch.dtype = torch.bfloat16


def passes(target, variants):
    from attn.backends.triton.topk.gradients import compute_gradients
    from attn.backends.triton.topk.output import compute_output

    for each in variants:
        query, out = (torch.zeros(1, 32, 1, each.heads, dim, dtype=each.dtype) for dim in each[1:3])
        key, value = (torch.zeros(1, 64, 1, 1, dim, dtype=each.dtype) for dim in each[1:3])
        table, lse = torch.zeros(2, dtype=torch.int32), torch.zeros(1, 1, each.heads, 32)
        mask = MaskSpec(indices=torch.zeros(1, 32, 1, 1, 2048, dtype=torch.int32))
        if each.paged:
            mask = mask._replace(q_starts=table, k_lengths=table, block_tables=table[None], page_size=64)
        problem = Problem(query, key, value, mask, 0.1, value_in_key=each.value_in_key)
        arguments = (
            problem,
            Outputs(out, lse),
            *(OutputGradients(out), Gradients(query, key, value, lse)) * each.backward,
        )
        yield str(each), lambda each=each, given=arguments: (compute_output, compute_gradients)[each.backward](*given)


QUICK = {"sm_90": [Variant()], "gfx942": [Variant(backward=True)]}
SHAPES = [
    Variant(),
    Variant(paged=False),
    Variant(64, 512, paged=False),
    Variant(16, value_in_key=False),
    Variant(8, 128, 128, False),
    Variant(64, 192, 128, False),
    Variant(dtype=torch.float32),
]
ALL = [each._replace(backward=backward) for each in SHAPES for backward in (False, True)]
EVERYTHING = os.environ.get("ATTN_COMPILE_ALL") == "1"


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_86", "sm_90", "sm_100", "gfx942"] if EVERYTHING else QUICK)
def test_kernels_fit_the_target(target):
    for kernel in compile_for(target, passes, ALL if EVERYTHING else QUICK[target]):
        assert kernel.shared <= SHARED_MEMORY[target], kernel
        if target == "sm_90":
            assert not garbled_products(kernel.cubin), kernel
            assert not kernel.spilled or "float32" in kernel.label or not has_tuned_compiler(), kernel
