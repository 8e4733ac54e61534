"""Layouts, siblings and extras of the public functions. The backends' numerics have their own tests."""

import itertools
import math

import pytest
import torch

import attn
from attn import dispatch
from attn import memory_efficient_attention as attention
from attn.api.arguments import AnyBackend
from tests.api.plain import DEVICES, assert_close, loss_of, normal, plain_attention, qkv, with_gradients


def test_three_layouts_agree():
    query, key, value = normal(2, 5, 6, 8), normal(2, 7, 6, 8), normal(2, 7, 6, 4)
    bias = normal(2, 6, 5, 7)
    out, lse = plain_attention(query, key, value, bias)
    assert_close(attention(query, key, value, bias, return_lse=True), (out, lse))

    grouped = [tensor.unflatten(2, (2, 3)) for tensor in (query, key, value, out)]
    results = attention(*grouped[:3], bias.unflatten(1, (2, 3)), return_lse=True)
    assert_close(results, (grouped[3], lse.unflatten(1, (2, 3))))

    results = attention(query[:, :, 0], key[:, :, 0], value[:, :, 0], bias[:, 0], return_lse=True)
    assert_close(results, (out[:, :, 0], lse[:, :1]))


def test_output_is_contiguous_and_can_be_changed_in_place():
    query, key, value = (tensor.transpose(1, 2) for tensor in qkv(2, 3, 5, 8, grad=True))
    out = attention(query, key, value)
    assert out.is_contiguous()
    assert_close(out.mul_(2), 2 * plain_attention(query, key, value)[0])


@pytest.mark.parametrize("shape", [(), (7,), (5, 7), (4, 1, 7), (2, 1, 5, 1), (2, 4, 5, 7)])
def test_bias_broadcasts_from_the_right_and_its_gradient_has_its_shape(shape):
    inputs = normal(2, 5, 4, 8, grad=True), *qkv(2, 7, 2, 8, grad=True)[:2], normal(*shape, grad=True)
    ours = with_gradients(lambda *tensors: attention(*tensors, return_lse=True), *inputs)
    assert_close(ours, with_gradients(plain_attention, *inputs))


@pytest.mark.parametrize("index", range(5))
def test_any_one_input_may_need_a_gradient(index):
    inputs = [*qkv(2, 5, 2, 8), normal(5, 5), normal(2)]
    inputs[index].requires_grad_()
    results = attention(*inputs[:4], sinks=inputs[4], return_lse=True)
    expected = torch.autograd.grad(loss_of(plain_attention(*inputs)), inputs[index])
    assert_close(torch.autograd.grad(loss_of(results), inputs[index]), expected)


def test_loss_may_use_the_lse_alone():
    query, key, value = qkv(grad=True)
    ours = with_gradients(lambda *tensors: attention(*tensors, value, return_lse=True)[1], query, key)
    assert_close(ours, with_gradients(lambda *tensors: plain_attention(*tensors, value)[1], query, key))


@pytest.mark.parametrize("device", DEVICES)
def test_expanded_keys_that_are_leaves_get_a_gradient_for_each_head(device):
    query = normal(2, 16, 2, 3, 64, device=device, grad=True)
    key, value = (normal(2, 16, 2, 1, 64, device=device).expand(query.shape).requires_grad_() for _ in range(2))

    def expected(*tensors):
        return plain_attention(*(tensor.double().flatten(2, 3) for tensor in tensors))[0].view(query.shape)

    assert_close(with_gradients(attention, query, key, value), with_gradients(expected, query, key, value))


@pytest.mark.parametrize("fused", [False, True])
def test_pages_first_cache_equals_the_flat_one(fused):
    tables = torch.tensor([[3, 0], [1, 4]], dtype=torch.int32)
    mask = attn.bias.PagedBlockDiagonalPaddedKeysMask.from_seqlens([2, 1], [7, 3], tables, 4, device="cpu")
    query, cache = normal(1, 3, 4, 8, grad=True), normal(5, 2, 4, 2, 8, grad=True)

    def flat(query, cache):
        return attention(query, *(half.reshape(1, 20, 2, 8) for half in cache.unbind(1)), mask)

    def paged(query, cache):
        return attention(query, *(half if fused else half.contiguous() for half in cache.unbind(1)), mask)

    assert_close(with_gradients(paged, query, cache), with_gradients(flat, query, cache))


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"), [(0, 3, 4, 2), (2, 0, 4, 2), (2, 3, 0, 2), (2, 3, 4, 0)]
)
def test_empty_tensors_reach_no_backend(batch, queries, keys, heads):
    inputs = normal(batch, queries, heads, 8, grad=True), *qkv(batch, keys, heads, 8, grad=True)[:2]
    with dispatch.recording() as launches:
        out, lse = attention(*inputs, return_lse=True)
        gradients = torch.autograd.grad(out.sum(), inputs)
    assert launches == []
    assert_close((out, lse), (torch.zeros_like(inputs[0]), torch.full((batch, heads, queries), -math.inf)))
    assert_close(gradients, [torch.zeros_like(tensor) for tensor in inputs])


def test_with_no_keys_the_lse_is_the_sink():
    sinks = torch.tensor([1.5, -math.inf], requires_grad=True)
    _, lse = attention(normal(2, 3, 2, 8), *qkv(2, 0, 2, 8)[:2], sinks=sinks, return_lse=True)
    assert_close(lse, sinks[:, None].expand(2, 2, 3))
    assert torch.autograd.grad(lse, sinks, torch.ones_like(lse))[0].tolist() == [6, 0]


def test_sinks_may_be_laid_out_by_group():
    tensors, sinks = qkv(2, 5, 2, 3, 8), normal(6, grad=True)
    flat = with_gradients(lambda sinks: attention(*tensors, sinks=sinks), sinks)
    assert_close(with_gradients(lambda sinks: attention(*tensors, sinks=sinks.view(2, 3)), sinks), flat)


def test_output_dtype_holds_with_gradients_too():
    inputs = qkv(dtype=torch.bfloat16, grad=True)
    out, gradients = with_gradients(lambda *tensors: attention(*tensors, output_dtype=torch.float32), *inputs)
    assert out.dtype == torch.float32
    assert [gradient.dtype for gradient in gradients] == [torch.bfloat16] * 3
    assert_close(gradients, with_gradients(attention, *inputs)[1])


@pytest.mark.parametrize("device", DEVICES)
def test_out_is_filled_and_returned(device):
    inputs = qkv(device=device)
    buffer = torch.full((2, 2, 16, 128), 7, dtype=inputs[0].dtype, device=device)
    out = buffer[..., :64].transpose(1, 2)
    assert attention(*inputs, out=out) is out
    assert_close(out, attention(*inputs))
    assert (buffer[..., 64:] == 7).all()


def test_autograd_notices_that_out_was_overwritten():
    out = normal(2, 16, 2, 64)
    product = normal(64, grad=True) * out
    attention(*qkv(), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_forward_records_no_graph():
    inputs = qkv(grad=True)
    out = attn.memory_efficient_attention_forward(*inputs)
    assert not out.requires_grad
    assert torch.is_grad_enabled()
    assert_close(out, plain_attention(*inputs)[0])


@pytest.mark.parametrize("shape", [(2, 5, 8), (2, 5, 3, 8), (2, 5, 2, 3, 8)])
def test_xformers_passes_by_hand_equal_autograd(shape):
    inputs, mask, grad = qkv(*shape, grad=True), attn.bias.LowerTriangularMask(), normal(*shape)
    out, lse = attn.memory_efficient_attention_forward_requires_grad(*inputs, mask, scale=0.3, softcap=2)
    gradients = attn.memory_efficient_attention_backward(grad, out, lse, *inputs, mask, scale=0.3, softcap=2)
    assert not any(tensor.requires_grad for tensor in (out, lse, *gradients))
    assert_close(gradients, torch.autograd.grad(attention(*inputs, mask, scale=0.3, softcap=2), inputs, grad))


def test_native_backward_gives_every_gradient():
    inputs = [*qkv(2, 5, 3, 8, grad=True), normal(3, 5, 5, grad=True), normal(3, grad=True)]
    grad, grad_lse = normal(2, 5, 3, 8), normal(2, 5, 3).mT
    with torch.no_grad():
        out, lse = attention(*inputs[:4], sinks=inputs[4], return_lse=True)
        gradients = attn.attention_backward(
            grad, out, lse.mT.contiguous().mT, *inputs[:4], sinks=inputs[4], grad_lse=grad_lse
        )
    assert_close(gradients, torch.autograd.grad(plain_attention(*inputs), inputs, (grad, grad_lse)))
    assert attn.attention_backward(grad, out, lse, *inputs[:3], inputs[3].detach())[3:] == (None, None)


def test_native_backward_replays_dropout_from_the_seed():
    query, key, _ = qkv(1, 8, 1, 8)
    identity, grad, seed = torch.eye(8).double().view(1, 8, 1, 8), normal(1, 8, 1, 8), torch.tensor(-12345)
    weights, lse = attn.memory_efficient_attention_forward_requires_grad(query, key, identity, p=0.5, seed=seed)
    assert 16 < (weights == 0).sum() < 48
    gradients = attn.attention_backward(grad, weights, lse, query, key, identity, p=0.5, seed=seed)
    assert_close(gradients.dv[0, :, 0], weights[0, :, 0].T @ grad[0, :, 0])


def kept_by(attend, **options):
    zeros, identity = torch.zeros(1, 64, 1, 64), torch.eye(64).view(1, 64, 1, 64)
    return attend(zeros, zeros, identity, p=0.5, **options)[0][0, :, 0] > 0


def test_seeds_that_people_type_give_unrelated_masks_with_no_symmetry():
    by_hand = attn.memory_efficient_attention_forward_requires_grad
    masks = [kept_by(by_hand, seed=torch.tensor(seed)) for seed in (0, 1, -1, 42)]
    for first, second in itertools.combinations([*masks, *(mask.T for mask in masks)], 2):
        assert 0.45 < (first == second).float().mean() < 0.55


def test_a_seed_drawn_by_hand_gives_the_main_calls_mask():
    torch.manual_seed(1)
    expected = kept_by(attention, return_lse=True)
    torch.manual_seed(1)
    seed = torch.randint(2**62, (1,))
    assert torch.equal(kept_by(attn.memory_efficient_attention_forward_requires_grad, seed=seed), expected)


def test_backward_over_shards_of_the_keys_adds_up():
    query, key, value = inputs = qkv(grad=True)
    out, lse = attention(*inputs, return_lse=True)
    grad = torch.randn_like(out)
    first, second = (
        attn.attention_backward(grad, out, lse, query, *shard)
        for shard in zip(key.chunk(2, 1), value.chunk(2, 1), strict=True)
    )
    joined = first.dq + second.dq, torch.cat([first.dk, second.dk], 1), torch.cat([first.dv, second.dv], 1)
    assert_close(joined, torch.autograd.grad(out, inputs, grad))


def test_only_dropout_moves_the_generator():
    inputs = qkv()
    state = torch.get_rng_state()
    attention(*inputs)
    with pytest.raises(ValueError, match="softcap"):
        attention(*inputs, p=0.5, softcap=-1)
    assert torch.equal(torch.get_rng_state(), state)
    first, second = attention(*inputs, p=0.5), attention(*inputs, p=0.5)
    torch.set_rng_state(state)
    assert torch.equal(attention(*inputs, p=0.5), first)
    assert not torch.equal(first, second)


def test_xformers_op_classes_mean_choose_for_me():
    class FwOp(AnyBackend):
        pass

    with dispatch.recording() as launches:
        with_gradients(lambda *tensors: attention(*tensors, op=(FwOp, None)), *qkv(grad=True))
    assert launches == [("forward", "reference"), ("backward", "reference")]
