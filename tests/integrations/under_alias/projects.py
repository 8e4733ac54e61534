"""Small programs that call xformers and flash_attn as well-known projects do. `test_alias.py` runs them."""

import functools
import importlib.metadata
import importlib.util
import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils import checkpoint

from attn import dispatch
from tests.integrations.plain import band, plain_attention


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_diffusers_finds_the_distribution_and_passes_an_op_pair():
    assert importlib.util.find_spec("xformers") is not None
    assert importlib.metadata.version("xformers") == "0.0.35"
    import xformers

    query, key, value = torch.randn(4, 9, 40), torch.randn(4, 7, 40), torch.randn(4, 7, 40)
    bias = torch.randn(4, 1, 7).expand(-1, 9, -1)
    op = xformers.ops.MemoryEfficientAttentionFlashAttentionOp
    out = xformers.ops.memory_efficient_attention(query, key, value, attn_bias=bias, op=op, scale=0.2)
    assert_close(out, (query @ key.mT * 0.2 + bias).softmax(-1) @ value)


def test_comfyui_checks_the_build_and_slices_a_padded_bias():
    import xformers
    import xformers.ops

    assert xformers._has_cpp_library and not xformers.version.__version__.startswith("0.0.18")
    query, key, value = torch.randn(3, 2, 11, 4, 16)
    bias = torch.randn(1, 1, 11, 16)[..., :11].expand(2, 4, -1, -1)
    out = xformers.ops.memory_efficient_attention(query, key, value, attn_bias=bias)
    assert_close(out.view(2, 11, 64), plain_attention(query, key, value, bias).flatten(2))


def test_a_web_ui_asks_whether_flash_attention_fits():
    import xformers.ops

    query, key, value = torch.randn(3, 2, 10, 2, 40)
    fw, bw = xformers.ops.MemoryEfficientAttentionFlashAttentionOp
    assert fw.supports(xformers.ops.fmha.Inputs(query=query, key=key, value=value, attn_bias=None))
    out = xformers.ops.memory_efficient_attention(query, key, value, attn_bias=None, op=(fw, bw))
    assert_close(out, plain_attention(query, key, value))


def test_dinov2_drops_samples_from_crops_of_two_sizes():
    from xformers.ops import fmha, index_select_cat, memory_efficient_attention, scaled_index_add, unbind

    crops = [torch.randn(4, 6, 8, requires_grad=True), torch.randn(3, 3, 8, requires_grad=True)]
    kept, projection = [torch.tensor([3, 0]), torch.tensor([1])], torch.nn.Linear(8, 24)
    gamma = torch.randn(8, requires_grad=True)

    bias = fmha.BlockDiagonalMask.from_seqlens([6, 6, 3])
    bias._batch_sizes = [2, 1]
    tokens = index_select_cat([crop.flatten(1) for crop in crops], kept).view(1, -1, 8)
    query, key, value = unbind(projection(tokens).reshape(1, -1, 3, 2, 4), 2)
    residuals = bias.split(memory_efficient_attention(query, key, value, attn_bias=bias).reshape(1, -1, 8))
    ours = [
        scaled_index_add(crop.clone(), index, residual, scaling=gamma, alpha=2.0)
        for crop, index, residual in zip(crops, kept, residuals, strict=True)
    ]

    expected = []
    for crop, index in zip(crops, kept, strict=True):
        residual = plain_attention(*projection(crop[index]).unflatten(-1, (3, 2, 4)).unbind(2)).flatten(2)
        expected.append(crop.index_add(0, index, 2 * gamma * residual))
    assert_close(ours, expected)
    leaves = [*crops, gamma, projection.weight]
    assert_close(*(torch.autograd.grad([x.square().sum() for x in outs], leaves) for outs in (ours, expected)))


def test_mistral_prefills_in_chunks_and_decodes_from_an_unwritten_cache():
    from xformers.ops.fmha import memory_efficient_attention
    from xformers.ops.fmha.attn_bias import (
        BlockDiagonalCausalMask,
        BlockDiagonalCausalWithOffsetPaddedKeysMask,
        BlockDiagonalMask,
    )

    query, key, value = torch.randn(3, 1, 12, 2, 8)
    windowed = plain_attention(*(x.view(2, 6, 2, 8) for x in (query, key, value)), band(6, left=3))
    first = BlockDiagonalCausalMask.from_seqlens([6, 6], device=query.device).make_local_attention(4)
    assert_close(memory_efficient_attention(query, key, value, first), windowed.reshape(1, 12, 2, 8))

    later = BlockDiagonalMask.from_seqlens(q_seqlen=[2, 2], kv_seqlen=[6, 6], device=query.device)
    out = memory_efficient_attention(
        query[:, [4, 5, 10, 11]], key, value, later.make_local_attention_from_bottomright(4)
    )
    assert_close(out.view(2, 2, 2, 8), windowed[:, 4:])

    cache = torch.full((2, 2, 7, 2, 8), math.nan)
    cache[:, :, :4] = torch.stack([key, value]).view(2, 2, 6, 2, 8)[:, :, 2:]
    step = BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 1], 7, [4, 4], device=query.device)
    assert_close(memory_efficient_attention(query[:, [5, 11]], *cache.view(2, 1, 14, 2, 8), step)[0], windowed[:, 5])


def test_vllm_expands_its_kv_heads_and_adds_alibi():
    from xformers import ops as xops
    from xformers.ops.fmha.attn_bias import (
        BlockDiagonalCausalMask,
        BlockDiagonalMask,
        LowerTriangularMaskWithTensorBias,
    )

    query, (key, value) = torch.randn(1, 10, 2, 3, 8), torch.randn(2, 1, 10, 2, 1, 8).expand(-1, -1, -1, -1, 3, -1)
    apart = torch.block_diag(torch.ones(4, 4), torch.ones(6, 6)).log()
    alibi = torch.randn(1, 2, 3, 10, 16)[..., :10]
    for bias, dense in (
        (BlockDiagonalMask.from_seqlens([4, 6]), apart),
        (BlockDiagonalCausalMask.from_seqlens([4, 6]).make_local_attention(3), apart + band(10, left=2)),
        (LowerTriangularMaskWithTensorBias(alibi), alibi + band(10)),
    ):
        op = xops.fmha.MemoryEfficientAttentionCkOp[0]
        out = xops.memory_efficient_attention_forward(query, key, value, attn_bias=bias, p=0.0, scale=8**-0.5, op=op)
        assert_close(out.view_as(query), plain_attention(query, key, value, dense))
    flat = [x.flatten(2, 3) for x in (query, key, value)]
    assert_close(xops.memory_efficient_attention_forward(*flat, type(bias)(alibi.flatten(1, 2))), out.flatten(2, 3))


def test_unsloth_reads_the_version_and_the_masks_class():
    import xformers.ops.fmha as xformers
    from xformers import __version__

    assert __version__ == importlib.metadata.version("xformers")
    mask = xformers.attn_bias.BlockDiagonalCausalMask.from_seqlens([5])
    assert isinstance(mask, xformers.attn_bias.BlockDiagonalCausalMask)
    query, key, value = torch.randn(3, 1, 5, 2, 8)
    for bias in (mask, xformers.attn_bias.LowerTriangularMask()):
        out = xformers.memory_efficient_attention(query, key, value, attn_bias=bias)
        assert_close(out, plain_attention(query, key, value, band(5)))


def test_audiocraft_does_without_the_profiler():
    from xformers import ops
    from xformers.ops import LowerTriangularMask

    with pytest.raises(ImportError, match=r"does not offer xformers\.profiler"):
        from xformers.profiler import profiler  # noqa: F401
    packed = torch.randn(2, 7, 3, 2, 8, requires_grad=True)
    out = ops.memory_efficient_attention(*ops.unbind(packed, dim=2), LowerTriangularMask(), p=0)
    expected = plain_attention(*packed.unbind(2), band(7))
    assert_close(*((x, *torch.autograd.grad(x.square().sum(), packed)) for x in (out, expected)))


def test_lingua_keeps_attention_from_being_recomputed():
    from xformers.ops import AttentionBias, fmha

    saved = [torch.ops.aten.mm.default, torch.ops.xformers_flash.flash_fwd.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    mask, x = fmha.attn_bias.LowerTriangularMask(), torch.randn(1, 6, 2, 8, requires_grad=True)
    assert isinstance(mask, AttentionBias)

    def layer(x):
        return fmha.memory_efficient_attention(x.sin(), x, x, attn_bias=mask).square().sum()

    with dispatch.recording() as launches:
        checkpoint.checkpoint(layer, x, use_reentrant=False, context_fn=contexts).backward()
    assert [direction for direction, _ in launches] == ["forward", "backward"]
    assert_close(x.grad, torch.autograd.grad(plain_attention(x.sin(), x, x, band(6)).square().sum(), x)[0])


def test_eva_clip_passes_dropout_and_scale():
    import xformers.ops as xops

    query, key = torch.randn(2, 8, 16, 2, 16)
    value = torch.eye(16)[None, :, None].expand(8, -1, 2, -1)  # the output is then the weights
    out = xops.memory_efficient_attention(query, key, value, p=0.25, scale=0.1, attn_bias=xops.LowerTriangularMask())
    weights = plain_attention(query, key, value, band(16), scale=0.1)
    assert_close(out, weights * (out != 0) / 0.75)
    assert 0.7 < (out != 0).sum() / (weights != 0).sum() < 0.8


def test_a_graph_decoder_changes_its_mask_in_place():
    from xformers.ops import fmha, rope_padded

    bias = fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 1], 8, [1, 1])
    bias.k_seqinfo.max_seqlen = 8
    bias.q_seqinfo.seqstart, bias.k_seqinfo.seqlen = bias.q_seqinfo.seqstart.clone(), bias.k_seqinfo.seqlen.clone()
    keys, values = torch.randn(2, 1, 16, 2, 8)
    for lengths in ([3, 5], [4, 8]):
        bias.k_seqinfo.seqlen.copy_(torch.tensor(lengths))
        query, key, value = torch.randn(3, 1, 2, 2, 8)
        query = rope_padded(query, key, value, keys, values, bias)
        out = fmha.memory_efficient_attention_forward(query, keys, values, bias)
        for place, length in enumerate(lengths):
            own = slice(8 * place, 8 * place + length)
            assert torch.equal(values[0, own][-1], value[0, place])
            assert_close(out[:, [place]], plain_attention(query[:, [place]], keys[:, own], values[:, own]))


def test_every_path_gives_attns_own_objects_and_the_rest_says_that_it_is_absent():
    import xformers.ops.unbind
    from xformers.ops.fmha.attn_bias import _PaddedSeqLenInfo
    from xformers.ops.fmha.common import AttentionFwOpBase
    from xformers.ops.fmha.triton_splitk import FwOp_S128
    from xformers.ops.tree_attention import TreeAttnMetadata

    import attn.cache

    assert _PaddedSeqLenInfo is attn.bias._PaddedSeqLenInfo and TreeAttnMetadata is attn.cache.TreeAttnMetadata
    assert callable(xformers.ops.unbind) and issubclass(FwOp_S128, AttentionFwOpBase)
    assert not hasattr(xformers.ops, "SwiGLU")
    for statement, error in (
        ("from xformers.ops import SwiGLU", ImportError),
        ("from xformers.ops.fmha.common import bmk2bmhk", ImportError),
        ("import xformers.ops.sp24", ModuleNotFoundError),
        ("xformers.ops.RMSNorm", AttributeError),
        ("xformers.ops.fmha.flash._flash_fwd", AttributeError),
    ):
        with pytest.raises(error, match=r"attn stands in .* does not offer xformers\.ops\."):
            exec(statement, {"xformers": xformers})


def test_hosts_find_both_flash_attention_distributions():
    import flash_attn
    import flash_attn_3.flash_attn_interface
    import flash_attn_interface

    assert flash_attn.__version__ == importlib.metadata.version("flash-attn") == "2.8.3"
    assert importlib.metadata.version("flash_attn_3") == "3.0.0"
    assert flash_attn_interface is flash_attn_3.flash_attn_interface
    distributions = importlib.metadata.packages_distributions()
    assert (distributions["flash_attn"][0], distributions["flash_attn_interface"][0]) == ("flash_attn", "flash_attn_3")
    assert all(map(importlib.util.find_spec, ["flash_attn", "flash_attn.bert_padding", "flash_attn_interface"]))


def test_remote_model_code_unpads_turns_and_attends():
    from flash_attn import flash_attn_varlen_qkvpacked_func
    from flash_attn.bert_padding import pad_input, unpad_input
    from flash_attn.ops.triton.rotary import apply_rotary

    qkv, angles = torch.randn(2, 6, 3, 2, 8), torch.randn(6, 4)
    rows, indices, cu_seqlens, longest, _ = unpad_input(qkv, torch.arange(6) < torch.tensor([[6], [4]]))
    apply_rotary(rows[:, :2].view(-1, 4, 8), angles.cos(), angles.sin(), 0, cu_seqlens, longest, True, inplace=True)
    out = pad_input(flash_attn_varlen_qkvpacked_func(rows, cu_seqlens, longest), indices, 2, 6)
    turned = torch.view_as_complex(qkv.unflatten(-1, (4, 2))) * (1j * angles[:, None, None]).exp()
    query, key, _ = torch.view_as_real(turned).flatten(-2)[1:, :4].unbind(2)
    assert_close(out[1:, :4], plain_attention(query, key, qkv[1:, :4, 2]))


def test_a_checkpointing_policy_names_flash_attentions_op():
    from flash_attn import flash_attn_func

    saved = [torch.ops.flash_attn._flash_attn_forward.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    x = torch.randn(1, 6, 2, 8, requires_grad=True)
    with dispatch.recording() as launches:
        checkpoint.checkpoint(flash_attn_func, x, x, x, use_reentrant=False, context_fn=contexts).sum().backward()
    assert [direction for direction, _ in launches] == ["forward", "backward"]


def test_what_attn_lacks_of_flash_attention_says_so_and_leaves_fallbacks_working():
    for statement, error in (
        ("from flash_attn import flash_attn_unpadded_func", ImportError),
        ("from flash_attn.ops.triton.absent import anything", ModuleNotFoundError),
        ("import flash_attn.absent.module", ModuleNotFoundError),
        ("from flash_attn_interface import _flash_attn_forward", ImportError),
        ("import flash_attn; flash_attn.layers.rotary.ApplyRotaryEmb", AttributeError),
    ):
        with pytest.raises(error, match=r"attn stands in .* does not offer flash_attn"):
            exec(statement)
    assert importlib.util.find_spec("flash_attn.absent") is None
