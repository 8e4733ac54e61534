"""diffusers' ways to switch xformers and FlashAttention on. `test_alias.py` runs them under the alias."""

import contextlib
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from torch.testing import assert_close

from attn import dispatch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.device(DEVICE), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@contextlib.contextmanager
def probing_here():
    """diffusers refuses a machine with no GPU, and then probes with a tensor on "cuda"."""
    randn = torch.randn
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.randn", lambda shape, device, dtype: randn(shape, device=DEVICE, dtype=dtype)),
    ):
        yield


def check_switch(model, inputs, switch, attentions):
    def results():
        out = model(**inputs).sample
        return out, torch.autograd.grad(out.square().mean(), list(model.parameters()), allow_unused=True)

    expected = results()
    switch()
    with dispatch.recording() as launches:
        assert_close(results(), expected, rtol=1e-4, atol=1e-5)
    assert [direction for direction, _ in launches] == ["forward"] * attentions + ["backward"] * attentions


@pytest.mark.parametrize("with_op", [False, True])
def test_a_unet_with_masked_cross_attention(with_op):
    from xformers.ops import MemoryEfficientAttentionFlashAttentionOp

    unet = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        block_out_channels=(32,),
        layers_per_block=1,
        cross_attention_dim=12,
        attention_head_dim=2,
    )
    inputs = {
        "sample": torch.randn(2, 4, 6, 6),
        "timestep": 3,
        "encoder_hidden_states": torch.randn(2, 7, 12),
        "encoder_attention_mask": torch.arange(7) < torch.tensor([[7], [3]]),
    }

    def switch():
        with probing_here():
            unet.enable_xformers_memory_efficient_attention(
                MemoryEfficientAttentionFlashAttentionOp if with_op else None
            )

    check_switch(unet, inputs, switch, attentions=8)


@pytest.mark.parametrize("backend", ["xformers", "flash", "flash_varlen", "_flash_varlen_3"])
def test_a_transformer_with_each_backend(backend):
    flux = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    inputs = {
        "hidden_states": torch.randn(2, 9, 4),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(9, 3),
        "txt_ids": torch.rand(5, 3),
    }
    # set_attention_backend also changes the default of every model, which the context puts back.
    with attention_backend("native"):
        check_switch(flux, inputs, lambda: flux.set_attention_backend(backend), attentions=2)


@pytest.mark.parametrize("variant", ["causal", "padding", "bias", "gqa"])
def test_the_backends_masks_and_grouped_heads(variant):
    query, (key, value) = torch.randn(2, 7, 4, 16), torch.randn(2, 2, 7, 2 if variant == "gqa" else 4, 16)
    options = {
        "causal": {"is_causal": True},
        "padding": {"attn_mask": torch.arange(7) < torch.tensor([[7], [3]])},
        "bias": {"attn_mask": torch.randn(2, 1, 1, 7)},
        "gqa": {"attn_mask": None, "enable_gqa": True},
    }[variant]
    ours, theirs = (
        dispatch_attention_fn(query, key, value, **options, backend=name) for name in ("xformers", "native")
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("shape", [(2, 7), (2, 1, 1, 7), (2, 4, 7, 7)])
def test_the_backend_hides_what_a_bool_mask_hides(shape, is_causal):
    query, (key, value) = torch.randn(2, 7, 4, 16), torch.randn(2, 2, 7, 2, 16)
    mask = (torch.rand(shape) < 0.5) | (torch.arange(7) == 0)
    out = dispatch_attention_fn(query, key, value, mask, is_causal=is_causal, enable_gqa=True, backend="xformers")
    whole = mask.view(2, -1, 7 if shape[1] == 4 else 1, 7) & (torch.ones(7, 7).tril().bool() | (not is_causal))
    assert_close(out, dispatch_attention_fn(query, key, value, whole, enable_gqa=True, backend="native"))


@pytest.mark.parametrize("backend", ["flash", "_flash_3"])
def test_flash_attention_gives_the_lse_that_context_parallelism_merges(backend, monkeypatch):
    if DEVICE == "cpu":  # diffusers registers its op for CUDA alone
        op = attention_dispatch._wrapped_flash_attn_3
        monkeypatch.setattr(attention_dispatch, "_wrapped_flash_attn_3", op._init_fn)
    query, key, value = torch.randn(3, 2, 7, 4, 16)
    out, lse = dispatch_attention_fn(query, key, value, attention_kwargs={"return_lse": True}, backend=backend)
    assert_close(out, dispatch_attention_fn(query, key, value, backend="native"))
    expected = (torch.einsum("bihd,bjhd->bhij", query, key) / 4).logsumexp(-1)
    assert_close(lse, expected if backend == "flash" else expected.mT)


def test_context_parallelism_runs_flash_attentions_passes_by_hand():
    class Attention(torch.autograd.Function):
        forward = staticmethod(attention_dispatch._flash_attention_forward_op)
        backward = staticmethod(attention_dispatch._flash_attention_backward_op)

    leaves = [x.requires_grad_() for x in torch.randn(3, 2, 7, 4, 16)]
    outs = Attention.apply(*leaves), dispatch_attention_fn(*leaves, backend="native")
    assert_close(*((out, *torch.autograd.grad(out.square().sum(), leaves)) for out in outs), atol=1e-4, rtol=1e-4)
