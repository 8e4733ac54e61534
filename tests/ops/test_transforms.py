"""Autocast, torch.func, checkpointing, modes and subclasses: the right result, or an error that says why not."""

import functools

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attn
from attn import dispatch
from attn import memory_efficient_attention as attention
from tests.api.plain import DEVICES, assert_close, loss_of, normal, plain_attention, qkv, with_gradients


def ours(query, key, value, bias=None, sinks=None):
    return attention(query, key, value, bias, sinks=sinks, return_lse=True)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_casts_like_sdpa(device):
    query, key, value = qkv(device=device, dtype=torch.float32, grad=True)
    bias = normal(2, 2, 16, 16, device=device, dtype=torch.float32, grad=True)
    inputs = query, key, value.half(), bias
    with torch.autocast(device, torch.float16):
        out, gradients = with_gradients(attention, *inputs)
    expected_out, expected_gradients = with_gradients(lambda *tensors: attention(*(t.half() for t in tensors)), *inputs)
    assert out.dtype == torch.float16
    assert torch.equal(out, expected_out)
    torch.testing.assert_close(gradients, expected_gradients, atol=4e-3, rtol=4e-3)
    with pytest.raises(ValueError, match="one dtype"):
        attention(*inputs)


def test_autocast_leaves_float64_alone():
    inputs = qkv()
    with torch.autocast("cpu"):
        out = attention(*inputs)
    assert torch.equal(out, attention(*inputs))


@pytest.mark.parametrize("device", DEVICES)
def test_vmap_of_plain_tensors_is_one_launch(device):
    inputs = normal(2, 3, 16, 2, 64, device=device, grad=True), *qkv(device=device, grad=True)[:2]
    with dispatch.recording() as launches:
        mapped = with_gradients(torch.vmap(attention, in_dims=(1, None, None)), *inputs)
    assert [direction for direction, _ in launches] == ["forward", "backward"]

    def looped(queries, key, value):
        return torch.stack([attention(query, key, value) for query in queries.unbind(1)])

    assert_close(mapped, with_gradients(looped, *inputs))


@pytest.mark.parametrize("in_dims", [(0, 0, 0, None, None), (None, None, None, 0, None), (0, None, None, 0, 0)])
def test_vmap_and_per_sample_gradients(in_dims):
    shapes = [(2, 5, 2, 8)] * 3 + [(5, 5), (2,)]
    inputs = [
        normal(*(() if dim is None else (3,)), *shape, grad=True) for dim, shape in zip(in_dims, shapes, strict=True)
    ]
    assert_close(*(with_gradients(torch.vmap(function, in_dims), *inputs) for function in (ours, plain_attention)))

    def per_sample(function):
        gradient = torch.func.grad(lambda *tensors: loss_of(function(*tensors)), argnums=tuple(range(5)))
        return torch.vmap(gradient, in_dims)(*inputs)

    assert_close(per_sample(ours), per_sample(plain_attention))


def test_a_gradient_hidden_under_two_transforms_is_not_dropped():
    query, key, value = qkv(2, 5, 2, 8)
    biases = normal(3, 5, 5, grad=True)

    def losses(function):
        both = torch.func.grad_and_value(lambda query, bias: loss_of(function(query, key, value, 2 * bias)))
        return with_gradients(lambda biases: torch.vmap(both, (None, 0))(query, biases)[1], biases)

    assert_close(losses(ours), losses(plain_attention))


def test_vmap_keeps_packed_sequences_apart():
    mask, inputs = attn.bias.BlockDiagonalMask.from_seqlens([2, 3], device="cpu"), qkv(3, 1, 5, 2, 8)
    mapped = torch.vmap(lambda *tensors: attention(*tensors, mask))(*inputs)
    assert_close(mapped[:, 0], plain_attention(*(tensor[:, 0] for tensor in inputs), mask.materialize((5, 5)))[0])


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_follows_its_randomness_flag(randomness):
    inputs = [tensor.expand(2, *tensor.shape) for tensor in qkv()]
    first, second = torch.vmap(functools.partial(attention, p=0.5), randomness=randomness)(*inputs)
    assert torch.equal(first, second) == (randomness == "same")


@pytest.mark.parametrize(
    "jacobian",
    [
        lambda function, inputs: torch.func.jacrev(function, argnums=(0, 1, 2))(*inputs),
        lambda function, inputs: torch.autograd.functional.jacobian(function, tuple(inputs), vectorize=True),
    ],
)
def test_jacobians(jacobian):
    inputs = qkv(1, 3, 1, 2)
    assert_close(jacobian(ours, inputs), jacobian(plain_attention, inputs))


@pytest.mark.parametrize("shape", [(1, 4, 2, 8), (1, 4, 1, 2, 8)])
def test_vjp_pulls_back_with_grad_mode_off(shape):
    out, pull_back = torch.func.vjp(attention, *qkv(*shape))
    expected = pull_back(out)
    with torch.no_grad():
        assert_close(pull_back(out), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(device, reentrant):
    function = functools.partial(attention, p=0.3)
    inputs = qkv(device=device, grad=True)
    torch.manual_seed(1)
    expected = with_gradients(function, *inputs)
    torch.manual_seed(1)
    out = checkpoint.checkpoint(function, *inputs, use_reentrant=reentrant)
    loss_of(out).backward()
    assert_close((out, [tensor.grad for tensor in inputs]), expected)


def test_selective_checkpointing_can_save_the_op():
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.attn.forward.default])
    saving = functools.partial(checkpoint.checkpoint, ours, use_reentrant=False, context_fn=contexts)
    inputs = qkv(grad=True)
    with dispatch.recording() as launches:
        results = with_gradients(saving, *inputs)
    assert [direction for direction, _ in launches] == ["forward", "backward"]
    assert_close(results, with_gradients(plain_attention, *inputs))


def test_a_table_changed_before_the_backward_pass_is_caught():
    mask = attn.bias.BlockDiagonalMask.from_seqlens([2, 3], device="cpu")
    out = attention(*qkv(1, 5, 2, 8, grad=True), mask)
    mask.q_seqinfo.seqstart[1] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flop_counts(device):
    inputs = [normal(*shape, device=device, grad=True) for shape in ((2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 16))]
    with FlopCounterMode(display=False) as forward:
        out = attention(*inputs)
    with FlopCounterMode(display=False) as backward:
        out.sum().backward()
    with FlopCounterMode(display=False) as into, torch.no_grad():
        attention(*inputs, out=torch.empty_like(out))
    scores = 2 * 4 * 5 * 7
    assert forward.get_total_flops() == into.get_total_flops() == 2 * scores * (8 + 16)
    assert backward.get_total_flops() == 2 * scores * (3 * 8 + 2 * 16)


def test_flop_count_of_a_packed_batch_uses_its_longest_sequence():
    with FlopCounterMode(display=False) as counter:
        attention(*qkv(1, 9, 2, 8), attn.bias.BlockDiagonalMask.from_seqlens([4, 4, 1], device="cpu"))
    assert counter.get_total_flops() == 2 * (2 * 9 * 4) * 16


def test_tensor_subclasses_see_the_op():
    first, second = qkv(), qkv()
    out = attention(*map(TwoTensor, first, second))
    assert_close((out.a, out.b), (attention(*first), attention(*second)))


def test_inference_mode():
    inputs = qkv(grad=True)
    with torch.inference_mode():
        out = attention(*inputs, out=torch.empty_like(inputs[0]))
    assert_close(out, plain_attention(*inputs)[0])


def test_vmap_does_not_hide_that_slopes_get_no_gradient():
    query, slopes = torch.ones(1, 3, 2, 8, requires_grad=True), torch.ones(5, 2, requires_grad=True)
    attend = torch.vmap(lambda own: attn.memory_efficient_attention(query, query, query, attn.bias.ALiBi(own)))
    attend(slopes.detach()).sum().backward()
    with pytest.raises(NotImplementedError, match="slopes"):
        attend(slopes).sum().backward()
