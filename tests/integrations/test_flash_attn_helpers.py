"""`flash_attn`'s helpers for padding and for rotary embeddings."""

import pytest
import torch

from attn.integrations.flash_attn import bert_padding
from attn.integrations.flash_attn.layers import rotary
from attn.integrations.flash_attn.ops.triton.rotary import apply_rotary
from tests.integrations.flash_reference import DEVICE, close, ints, randn, starts, turned, with_gradients


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exact(x, cos, sin, interleaved=False, offsets=(0, 0), join=torch.stack):
    rows = zip(x, offsets, strict=True)
    return join([turned(each, cos, sin, torch.arange(len(each)) + offset, interleaved) for each, offset in rows])


def test_unpadding_keeps_what_either_mask_keeps_and_padding_undoes_it():
    x, mask = randn(3, 4, 2, 5, grad=True), ints([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]])
    unused = ints([[0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 1, 0]]).bool()
    tokens, indices, cu_seqlens, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert (indices.tolist(), cu_seqlens.tolist(), used.tolist()) == ([0, 2, 3, 9, 10], [0, 3, 3, 5], [3, 0, 1])
    assert (indices.dtype, cu_seqlens.dtype, used.dtype) == (torch.int64, torch.int32, torch.int32)
    assert type(longest) is int and longest == 3
    kept = x * (mask.bool() | unused)[..., None, None]
    close(with_gradients(bert_padding.pad_input(tokens, indices.int(), 3, 4), x), with_gradients(kept, x))
    with pytest.raises(ValueError, match=r"the mask must be \[3, 4\]"):
        bert_padding.unpad_input(x, mask[:, :3])


def test_unpadding_rows_of_several_documents():
    x = randn(2, 5, 3)
    tokens, indices, cu_seqlens, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, ints([[1, 3, 0, 0, 0], [2, 0, 0, 0, 0]])
    )
    assert (indices.tolist(), cu_seqlens.tolist(), longest) == ([0, 1, 2, 3, 5, 6], [0, 1, 4, 6], 3)
    assert torch.equal(tokens, torch.cat([x[0, :4], x[1, :2]]))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [3, 8])
@pytest.mark.parametrize("offsets", [2, [4, 0]])
def test_rotary_batched_and_packed(interleaved, pairs, offsets):
    x, (cos, sin) = randn(2, 5, 3, 16, grad=True), randn(2, 12, pairs)
    given, offsets = (offsets, [offsets] * 2) if isinstance(offsets, int) else (ints(offsets), offsets)
    out = rotary.apply_rotary_emb(x, cos, sin, interleaved, seqlen_offsets=given)
    close(with_gradients(out, x), with_gradients(exact(x, cos, sin, interleaved, offsets), x))
    close(
        apply_rotary(x, cos, sin, given, interleaved=interleaved, conjugate=True),
        exact(x, cos, -sin, interleaved, offsets),
    )

    rows = x.flatten(0, 1)
    out = rotary.apply_rotary_emb_func(rows, cos, sin, interleaved, False, given, starts([7, 2]), 7)
    expected = torch.cat([exact(rows[:9].split([7, 2]), cos, sin, interleaved, offsets, torch.cat), rows[9:]])
    close(with_gradients(out, x), with_gradients(expected, x))


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_torch_versions(interleaved):
    x, (cos, sin) = randn(2, 5, 3, 16), randn(2, 5, 6)
    close(rotary.apply_rotary_emb_torch(x, cos, sin, interleaved), exact(x, cos, sin, interleaved))
    close(rotary.apply_rotary_emb_torch(x, *(t.expand(2, -1, -1) for t in (cos, sin))), exact(x, cos, sin))
    ones = torch.ones(5, 8, device=DEVICE)
    close(rotary.rotate_half(x, interleaved), exact(x, 0 * ones, ones, interleaved))


@pytest.mark.parametrize("source", ["leaf", "result", "part of a split"])
def test_rotary_in_place_keeps_the_gradient(source):
    leaf, (cos, sin, cos_k, sin_k) = randn(2, 5, 3, 2, 16, grad=True), randn(4, 5, 4)
    twin = leaf.detach().clone().requires_grad_()
    qkv = {"leaf": leaf, "result": leaf * 1, "part of a split": torch.stack([leaf, leaf]).unbind()[1]}[source]
    out = rotary.apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k)
    expected = torch.stack([exact(twin[:, :, 0], cos, sin), exact(twin[:, :, 1], cos_k, sin_k), twin[:, :, 2]], 2)
    close(with_gradients(out, leaf), with_gradients(expected, twin))
    assert torch.equal(qkv, out)


def test_the_other_ways_in_place():
    x, (cos, sin) = randn(2, 5, 8, 16), randn(2, 5, 8)
    whole = exact(x, cos, sin)
    grouped, kv, alone = x.clone(), x.clone().unflatten(2, (2, 4)), x.clone()
    assert rotary.apply_rotary_emb_qkv_(grouped, cos, sin, num_heads_q=4) is grouped
    assert rotary.apply_rotary_emb_kv_(kv, cos, sin) is kv and apply_rotary(alone, cos, sin, inplace=True) is alone
    close(grouped, torch.cat([whole[:, :, :6], x[:, :, 6:]], 2))
    close(kv.flatten(2, 3), torch.cat([whole[:, :, :4], x[:, :, 4:]], 2))
    close(alone, whole)


@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module(scale_base):
    module, qkv = rotary.RotaryEmbedding(8, 100, True, scale_base, DEVICE), randn(2, 5, 3, 2, 16)
    positions, m = torch.arange(8, device=DEVICE)[:, None], torch.arange(4, device=DEVICE)
    angles = positions * 100.0 ** (-m / 4)
    decay = 1 if scale_base is None else ((2 * m + 3.2) / 11.2) ** ((positions - 4) / scale_base)
    q = exact(qkv[:, :, 0], angles.cos() * decay, angles.sin() * decay, True, (3, 3))
    k = exact(qkv[:, :, 1], angles.cos() / decay, angles.sin() / decay, True, (3, 3))
    expected = torch.stack([q, k, qkv[:, :, 2]], 2)
    with pytest.raises(ValueError, match="needs max_seqlen"):
        module(qkv, seqlen_offset=ints([3, 3]))
    with torch.inference_mode():
        close(module(qkv.clone(), seqlen_offset=3), expected)
    leaves = [x.clone().requires_grad_() for x in (qkv[:, :, 0], qkv[:, :, 1:])]
    close(module(*leaves, ints([3, 3]), max_seqlen=8), (q, expected[:, :, 1:]))
    assert not module.state_dict()


def test_a_model_cast_to_16_bits_keeps_its_angles():
    module = rotary.RotaryEmbedding(8).bfloat16()
    module._update_cos_sin_cache(4000, torch.device("cpu"), torch.float32)
    close(module._cos_cached[-1], (3999 * 10000.0 ** (-torch.arange(4).double() / 4)).cos(), 1e-3)


def test_positions_past_the_tables_never_pass_for_others():
    x, (cos, sin) = randn(2, 5, 1, 16), randn(2, 6, 8)
    with pytest.raises(ValueError, match="at least 7 positions"):
        rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=2)
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="a token is at 6"):
            rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=ints([0, 2]))
    else:
        assert rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=ints([0, 2]))[1, 4].isnan().all()
