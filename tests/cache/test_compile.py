"""The write's kernel, compiled for GPUs that are not here."""

import pytest
import torch

from attn import QuantizedKV
from attn.bias import BlockDiagonalCausalWithOffsetPaddedKeysMask
from attn.cache import Rope, _run, rope_padded, write_kv
from tests.backends.triton_compile import compile_for

pytest.importorskip("triton")


def writes(target):
    _run.has_kernel = lambda device: True  # this process only compiles
    plain, rope = torch.zeros(4, 16, 8, 128, dtype=torch.bfloat16), Rope.from_theta(128)

    def write(tokens, keys, values):
        query, key, value = torch.zeros(1, tokens, 48, 128, dtype=torch.bfloat16).split([32, 8, 8], 2)
        slots = torch.arange(tokens)
        return lambda: write_kv(key, value, keys, values, slots, query=query, rope=rope, positions=slots)

    for tokens in (1, 16, 37):
        yield "plain", write(tokens, plain, plain.clone())
    int4, fp8 = QuantizedKV.quantize(plain, "int4", groups=4), QuantizedKV.quantize(plain, "fp8_e4m3", per="layer")
    int8 = QuantizedKV.quantize(plain, "int8", per="head")
    yield "quantized", write(5, int4, fp8)
    yield "calibrated", write(5, int8, fp8)
    mask = BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 2], 8, [3, 4], device="cpu")
    yield "padded", lambda: rope_padded(*[plain[:1, :3]] * 3, plain[1:2], plain[2:3], mask)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "wide_store"), [("sm_80", "st.global.v4"), ("gfx942", "store_dwordx4")])
def test_one_launch_with_wide_stores_whatever_the_length(target, wide_store):
    kernels = compile_for(target, writes)
    assert len(kernels) == 6
    assert len({kernel.key for kernel in kernels}) == 4
    for kernel in kernels:
        assert wide_store in kernel.assembly, kernel
        assert kernel.spilled <= 64, kernel  # the sine keeps a few words in memory, for huge angles
