"""Attention on a QuantizedKV is attention on the numbers that it stands for, on every backend that reads one."""

import pytest
import torch

import attn
from attn import QuantizedKV
from benchmarks.decode_calls import software_fp8, triton_only
from tests.harness import BACKENDS, DEVICE, GPU, Case
from tests.harness.recipes import as_is, by, check_recipe

READERS = [name for name in ("split_k", "triton_tiled", "reference") if name in BACKENDS]
PAGED = Case(queries=(1, 2), keys=(3000 if GPU else 270, 21), heads=4, kv_heads=2, right=0, cache="paged", gradients=())


def int4_words(tensor):
    """xformers' rows: two coefficient words, then the codes."""
    quantized = QuantizedKV.quantize(tensor, "int4", groups=2)
    coefficients = torch.stack((quantized.scale, quantized.shift), -1).flatten(-2).view(torch.int32)
    return QuantizedKV.from_int4_words(torch.cat((coefficients, quantized.codes.view(torch.int32)), -1), 2)


def fp8_words(tensor):
    scale, shift = tensor.abs().amax(-1, keepdim=True).half() / 256, tensor.mean(-1, keepdim=True).half()
    codes = QuantizedKV.quantize(tensor, "fp8_e4m3", scale=scale, shift=shift).codes
    return QuantizedKV.from_fp8_words(codes.view(torch.int32), torch.cat((scale, shift), -1).view(torch.int32)[..., 0])


def strided(tensor):
    quantized = QuantizedKV.quantize(tensor, "int8", groups=tensor.shape[-1], per="head")
    return QuantizedKV(quantized.codes.repeat_interleave(2, -1)[..., ::2], "int8", quantized.scale)


RECIPES = {
    "int8_fp8_by_layer": (PAGED, by("int8", "layer"), by("fp8_e4m3", "layer")),
    "int4_in_groups": (PAGED.but(head_dim=128), by("int4", groups=4), by("int4", groups=2)),
    "float16_fp8_int8": (PAGED.but(dtype=torch.float16), by("fp8_e4m3", "head"), by("int8")),
    "xformers_words": (PAGED.but(dtype=torch.float16, cache="padded"), int4_words, fp8_words),
    "values_alone_in_odd_groups": (PAGED.but(head_dim=96), as_is, by("int4", groups=3)),
    "float32_by_channel": (PAGED.but(dtype=torch.float32), strided, by("fp8_e4m3")),
}


@pytest.mark.parametrize("backend", READERS)
@pytest.mark.parametrize("name", RECIPES)
def test_recipe(name, backend):
    check_recipe(*RECIPES[name], backend)


@pytest.mark.hopper
@pytest.mark.parametrize("as_on_other_gpus", [triton_only, software_fp8])
@pytest.mark.parametrize("name", ["int8_fp8_by_layer", "int4_in_groups", "float16_fp8_int8"])
def test_recipe_without_the_cuda_kernel(name, as_on_other_gpus):
    with as_on_other_gpus():
        check_recipe(*RECIPES[name], "split_k")


@pytest.mark.parametrize("backend", READERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("format", "code_dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("int8", torch.int8)])
def test_all_256_codes(format, code_dtype, dtype, backend):
    """A query on a single key returns its value, and as its LSE their product. Each NaN code has a head to itself."""
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(1, 1, 4, 64)
    is_nan = codes & 0x7F == 0x7F
    codes = torch.cat((codes.masked_fill(is_nan, 0), codes[:, :, 1::2]), 2).view(code_dtype)
    kv = QuantizedKV(codes, format, torch.ones((), device=DEVICE))
    query = torch.eye(64, dtype=dtype, device=DEVICE).view(1, 64, 1, 64).repeat(1, 1, 6, 1)
    out, lse = attn.memory_efficient_attention(query, kv, kv, scale=1.0, return_lse=True, op=backend)

    values = codes.cpu().float().view(6, 64)
    spoilt = values.isnan().any(1, keepdim=True)
    assert spoilt.sum() == 2 * (format == "fp8_e4m3")
    exactly = {"atol": 0, "rtol": 0, "equal_nan": True}
    torch.testing.assert_close(lse.cpu().view(6, 64), values.masked_fill(spoilt, torch.nan), **exactly)
    torch.testing.assert_close(out.cpu().float()[0, 0], values.masked_fill(spoilt, torch.nan), **exactly)


@pytest.mark.gpu
@pytest.mark.skipif("split_k" not in BACKENDS, reason="needs Triton")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_all_256_codes_without_fp8_hardware(dtype):
    with software_fp8():
        test_all_256_codes("fp8_e4m3", torch.float8_e4m3fn, dtype, "split_k")
