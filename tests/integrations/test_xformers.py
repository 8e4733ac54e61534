import pickle

import pytest
import torch
from torch.testing import assert_close

import attn
from attn.integrations.xformers import attn_bias_utils, ops
from attn.integrations.xformers.ops import fmha
from attn.integrations.xformers.ops.fmha import merge_training, triton_splitk
from tests.integrations.plain import plain_attention

PAIRS = ["Cutlass", "FlashAttention", "CutlassFwdFlashBw", "Ck", "SplitKCk", "CutlassBlackwell"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", PAIRS)
def test_every_pair_runs_both_passes_by_hand(name):
    fw, bw = pair = getattr(fmha, f"MemoryEfficientAttention{name}Op")
    assert pickle.loads(pickle.dumps(pair)) == pair and fw.NAME != bw.NAME and fw.is_available()
    tensors = [x.requires_grad_() for x in (*torch.randn(3, 2, 5, 2, 8), torch.randn(2, 2, 5, 5))]
    inputs, grad = fmha.Inputs(*tensors, p=0.3), torch.randn(2, 5, 2, 8)
    assert fw.supports(inputs) and bw.supports(inputs)

    torch.manual_seed(1)
    out, context = fw.apply(inputs, needs_gradient=True)
    gradients = bw.apply(context, inputs, grad)
    torch.manual_seed(1)
    expected = ops.memory_efficient_attention(*tensors, p=0.3, op=pair)
    assert_close(out, expected)
    assert_close((gradients.dq, gradients.dk, gradients.dv, gradients.db), torch.autograd.grad(expected, tensors, grad))
    assert fw.apply(inputs, needs_gradient=False)[1] is None


def test_an_op_says_why_it_refuses():
    query = torch.randn(1, 4, 2, 8)
    (reason,) = fmha.flash.FwOp.not_supported_reasons(fmha.Inputs(query, query.half(), query))
    assert "one dtype" in reason
    assert attn.bias.BlockDiagonalMask in fmha.flash3.FwOp_KVSplit.SUPPORTED_ATTN_BIAS_TYPES


def test_the_fa3_switch_is_remembered():
    fmha._set_use_fa3(False)
    assert fmha._get_use_fa3() is False
    fmha._set_use_fa3(True)


def test_split_k_keeps_a_partial_result_wide():
    inputs = fmha.Inputs(*torch.randn(3, 1, 4, 2, 8).half(), is_partial=True)
    out, context = triton_splitk.FwOp_S4.apply(inputs, needs_gradient=False)
    assert out.dtype is torch.float32 and context.lse.shape == (1, 2, 4)


def coefficient_words(*shape):
    scale, shift = torch.rand(2, *shape, 1).half() / 4
    return torch.cat([scale, shift], -1).view(torch.int32)[..., 0], scale.float(), shift.float()


@pytest.mark.parametrize("groups", [1, 4])
def test_int4_words_are_read_by_the_ops_num_groups(groups):
    codes = torch.randint(16, (2, 2, 9, 2, 1, 32))
    coefficients, scale, shift = coefficient_words(*codes.shape[:-1], groups)
    words = (codes.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()
    key, value = torch.cat([coefficients, words], -1).expand(-1, -1, -1, -1, 3, -1)
    numbers = (codes.unflatten(-1, (groups, -1)) * scale + shift).flatten(-2)
    query, op = torch.randn(2, 1, 2, 3, 32), type("Op", (triton_splitk.FwOp,), {"NUM_GROUPS": groups})
    for _ in range(2):  # a repeated call may take another route
        out = ops.memory_efficient_attention_forward(query, key, value, op=op if groups > 1 else None)
        assert_close(out, plain_attention(query, *numbers))
    assert op.supports(fmha.Inputs(query, key, value)) and not fmha.flash.BwOp.supports(fmha.Inputs(query, key, value))
    op.NUM_GROUPS = 2
    with pytest.raises(ValueError, match="NUM_GROUPS=2"):
        ops.memory_efficient_attention_forward(query, key, value, op=op)


def test_fp8_words_come_with_their_coefficients():
    codes = torch.randn(2, 2, 9, 2, 16).to(torch.float8_e4m3fn)
    (key_words, value_words), scale, shift = coefficient_words(*codes.shape[:-1])
    query = torch.randn(2, 1, 2, 16)
    inputs = triton_splitk.InputsFp8(query, *codes.view(torch.int32), k_fp8_scale_shift=key_words)
    with pytest.raises(ValueError, match="go together"):
        triton_splitk.FwOp.apply(inputs, needs_gradient=False)
    inputs.v_fp8_scale_shift = value_words
    out, _ = triton_splitk.FwOp.apply(inputs, needs_gradient=False)
    assert_close(out, plain_attention(query, *(codes.float() * scale + shift)))


@pytest.mark.parametrize("heads", [(), (2,), (2, 3)])
def test_partials_merge_with_gradients_after_a_rearrangement(heads):
    leaves = query, key, value = [x.requires_grad_() for x in torch.randn(3, 2, 6, *heads, 8)]
    partial = merge_training.memory_efficient_attention_partial_autograd
    early = partial(query, key[:, :2], value[:, :2])
    late = partial(query.flip(1), key[:, 2:], value[:, 2:]).apply(lambda x: x.flip(1))
    outs = merge_training.merge_attentions_autograd(early, late), plain_attention(*leaves)
    assert_close(*((out, *torch.autograd.grad(out.square().sum(), leaves)) for out in outs))
    with pytest.raises(ValueError, match="head dim"):
        early.apply(lambda x: x[..., :4])
    with pytest.raises(ValueError, match="at least one"):
        merge_training.merge_attentions_autograd()


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_evenly_spaced_tensors_stack_without_a_copy(dim):
    x = torch.randn(3, 4, 5, requires_grad=True)
    parts = x.unbind(dim)
    assert ops.get_stack_strides(parts, dim) == x.stride()
    stacked = ops.stack_or_none(parts, dim)
    assert stacked.data_ptr() == x.data_ptr() and torch.equal(stacked, x)
    assert torch.equal(torch.autograd.grad(stacked, x, x.detach())[0], x)

    gradient = torch.randn(3, 4, 5)
    (result,) = torch.autograd.grad(ops.unbind(x, dim), x, gradient.unbind(dim))
    assert result.data_ptr() == gradient.data_ptr() and torch.equal(result, gradient)


def test_other_tensors_do_not():
    x = torch.randn(4, 3, 3)
    for parts in ([x[0]], [x[0], x[1], x[3]], [x[1], x[0]], [x[0], x[1].T], [x[0], x.clone()[1]], [x[0], x[1, :2]]):
        assert ops.get_stack_strides(parts, 0) is None and ops.stack_or_none(parts, 0) is None
    assert torch.autograd.gradcheck(lambda x: ops.unbind(x, 1)[1], x.double().requires_grad_())


def test_indexing_refuses_mismatched_shapes_and_changes_nothing():
    x, index = torch.zeros(3, 2, 4), torch.tensor([2])
    with pytest.raises(ValueError, match=r"source \[2, 2, 4\]"):
        ops.scaled_index_add(x, index, torch.ones(2, 2, 4))
    with pytest.raises(ValueError, match=r"scaling must have shape \[4\]"):
        ops.scaled_index_add(x, index, torch.ones(1, 2, 4), torch.ones(2))
    with pytest.raises(ValueError, match="not 1 and 2"):
        ops.index_select_cat([x], [index, index])
    assert not x.any()
    assert ops.scaled_index_add(x, index, torch.ones(1, 2, 4), alpha=3) is x and x.sum((1, 2)).tolist() == [0, 0, 24]


def test_scaled_index_add_rounds_its_gradient_once():
    source, scaling, grad = torch.randn(3, 8, 64).half().requires_grad_(), torch.randn(64).half(), torch.randn(3, 8, 64)
    ops.scaled_index_add(torch.zeros(3, 8, 64).half(), torch.arange(3), source, scaling, 0.73).backward(grad.half())
    assert torch.equal(source.grad, (grad.half().float() * 0.73 * scaling).half())


def test_the_ops_describe_themselves():
    op = fmha.flash.FwOp
    assert op.SUPPORTS_OUTPUT_DTYPE and op.CUDA_MAXIMUM_COMPUTE_CAPABILITY is None
    assert op.shape_not_supported_reasons(Mq=3, Mkv=0, K=op.SUPPORTED_MIN_K, Kv=1000) == []
    assert "head dims must be at least 1" in op.shape_not_supported_reasons(3, 5, 0, 8)[0]
    assert triton_splitk.FwOp_Map[32] is triton_splitk.FwOp_S32 and triton_splitk.FwOp_Map[48].SPLIT_K == 48
    assert pickle.loads(pickle.dumps(fmha.ck_splitk.FwOp_S4)).NAME == "ck_splitK4@attn"
    partial = merge_training.memory_efficient_attention_partial_autograd
    assert [partial(*torch.randn(3, *[2] * rank)).is_bmghk() for rank in (4, 5)] == [False, True]


def test_a_causal_tensor_bias_materializes_as_a_sum_does():
    tensor = torch.randn(2, 3, 4, 5)
    dense = fmha.attn_bias.LowerTriangularMaskWithTensorBias(tensor).materialize((1, 1, 4, 5), torch.float16)
    assert_close(dense, tensor + torch.ones(4, 5).tril().log().half())


@pytest.mark.parametrize("kind", fmha.flash.FwOp.SUPPORTED_ATTN_BIAS_TYPES, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("heads", [(2,), (2, 3)])
def test_every_listed_bias_can_be_drawn_at_random_and_checked(kind, heads):
    fmt = "BMHK" if len(heads) == 1 else "BMGHK"
    bias = attn_bias_utils.create_attn_bias(
        kind, 3, heads[-1], heads[0], 5, 8, "cpu", torch.float32, False, fmt, None, 4
    )
    batch = 1 if isinstance(bias, fmha.VARLEN_BIASES) else 3
    query, (key, value) = torch.randn(batch, 15 // batch, *heads, 8), torch.randn(2, batch, 24 // batch, *heads, 8)
    assert type(bias) is kind
    expected = attn_bias_utils.ref_attention(query, key, value, bias)
    assert_close(ops.memory_efficient_attention(query, key, value, bias), expected)


def test_a_cache_cut_into_pages_gives_the_same_attention():
    query, (keys, values), lengths = torch.randn(1, 3, 2, 8), torch.randn(2, 3, 10, 2, 8), [10, 1, 5]
    tables, *pages = attn_bias_utils.pack_kv_cache(keys, values, lengths, 4)
    mask = fmha.attn_bias.PagedBlockDiagonalPaddedKeysMask.from_seqlens([1] * 3, lengths, tables, 4)
    hidden = (torch.arange(10) < torch.tensor(lengths)[:, None]).log()[:, None, None]
    expected = attn_bias_utils.ref_attention_bmhk(query.transpose(0, 1), keys, values, hidden)
    assert pages[0].shape == (1, 24, 2, 8)
    assert_close(ops.memory_efficient_attention(query, *pages, mask), expected.transpose(0, 1))
