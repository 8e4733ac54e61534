"""Stands in for xformers' tests/utils.py, which its source distribution leaves out. The reference is xformers' own."""

import pytest
import torch
from xformers.attn_bias_utils import pack_kv_cache
from xformers.ops import fmha

from . import attn_bias_utils

ref_attention_for_test = attn_bias_utils.ref_attention
ref_attention_bmhk_for_test = attn_bias_utils.ref_attention_bmhk
rocm_only = pytest.mark.skip(reason="it tests xformers' ROCm kernels")


def unchanged(test):
    return test


cuda_only = cuda_or_mtia_only = disable_on_mtia = disable_on_rocm = disable_tf32 = unchanged  # TF32 is off by default


def use_cpu_ref(device):
    return False


def assert_allclose(out, ref, msg="failed", atol=1e-8, rtol=1e-5):
    assert (out.shape, out.dtype) == (ref.shape, ref.dtype), msg
    if not torch.allclose(out, ref, rtol=rtol, atol=atol):
        ratio = (out - ref).abs().float() / (atol + rtol * ref.abs().float())
        wrong = f"{(~(ratio <= 1)).sum()} of {ratio.numel()} elements"
        raise AssertionError(f"{msg}: {wrong} are off, by up to {ratio.max():.2f} times the tolerance")


def construct_fp8_attention_inputs(B, Mkv, Mq, Hkv, Hq, K, page_size, device, dtype):
    """A padded cache in FP8 and dequantized, and then the same two in pages."""
    lengths = torch.randint(0, Mkv, (B,)).tolist()
    query = torch.randn(1, B * Mq, Hkv, Hq // Hkv, K, dtype=dtype, device=device)
    cache = torch.randn(2, B, Mkv, Hkv, K, device=device)
    padded = fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([Mq] * B, Mkv, lengths)
    tables, *pages = pack_kv_cache(*cache, lengths, page_size)
    paged = padded.make_paged(tables, page_size, fmha.attn_bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask)

    def for_each_head(tensor):
        return tensor.expand(-1, -1, -1, -1, Hq // Hkv, -1)

    def both_forms(rows, mask):
        rows = rows.reshape(2, 1, -1, Hkv, 1, K)
        shift = rows.mean(-1, keepdim=True).half()
        scale = (448 / (rows - shift).abs().amax(-1, keepdim=True)).nan_to_num(posinf=1).half()
        codes = ((rows - shift) / scale).to(torch.float8_e4m3fn)
        of_keys, of_values = for_each_head(torch.cat([scale, shift], -1).view(torch.int32))[..., 0].contiguous()
        quantized = fmha.triton_splitk.InputsFp8(
            query, *for_each_head(codes.view(torch.int32)), mask, k_fp8_scale_shift=of_keys, v_fp8_scale_shift=of_values
        )
        return quantized, fmha.Inputs(query, *for_each_head((codes.half() * scale + shift).to(dtype)), mask)

    return *both_forms(cache, padded), *both_forms(torch.stack(pages), paged)
