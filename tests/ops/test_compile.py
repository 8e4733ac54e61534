"""torch.compile and torch.export: as eager, in one graph for all lengths."""

import functools
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attn
from attn import bias as biases
from attn import memory_efficient_attention as attention
from attn.api.arguments import make_call
from attn.ops import library
from attn.ops.call import flatten
from tests.api.plain import DEVICES, assert_close, loss_of, normal, qkv, with_gradients

compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def paged_mask(length):
    tables = torch.arange(length // 2, dtype=torch.int32).flip(0).view(2, -1)
    return biases.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
        [5, length - 5], [7, length // 2], tables, 2, device="cpu"
    )


MASKS = {
    "none": lambda length: None,
    "causal": lambda length: biases.LowerTriangularMask(),
    "window": lambda length: biases.LocalAttentionFromBottomRightMask(3, 2),
    "float": lambda length: normal(2, length, length),
    "bool": lambda length: normal(length, length) > -1,
    "packed": lambda length: biases.BlockDiagonalCausalMask.from_seqlens([5, length - 5], device="cpu"),
    "padded": lambda length: biases.BlockDiagonalPaddedKeysMask.from_seqlens(
        [5, length - 5], length // 2, [7, length // 2 - 1], device="cpu"
    ),
    "paged": paged_mask,
    "combined": lambda length: biases.LowerTriangularMask() + biases.ALiBi(torch.ones(2)) + normal(length, length),
}


@pytest.mark.parametrize("kind", MASKS)
def test_one_graph_serves_every_length(kind):
    function = compiled(attention)
    for length in (36, 64, 100):
        inputs, mask = qkv(1, length, 2, 8, grad=True), MASKS[kind](length)
        with torch.compiler.set_stance("default" if length == 36 else "fail_on_recompile"):
            results = with_gradients(functools.partial(function, attn_bias=mask), *inputs)
        assert_close(results, with_gradients(functools.partial(attention, attn_bias=mask), *inputs))


def every_extra(query, key, value, bias, sinks):
    return attention(query, key, value, bias, scale=0.2, softcap=3.0, sinks=sinks, return_lse=True, op="reference")


def extras(length=6):
    shapes = (2, length, 4, 8), (2, length, 2, 8), (2, length, 2, 16), (4, length, length), (4,)
    return [normal(*shape, grad=True) for shape in shapes]


def test_every_extra():
    inputs = extras()
    assert_close(with_gradients(compiled(every_extra), *inputs), with_gradients(every_extra, *inputs))


def test_one_tensor_as_query_key_and_value_under_autocast():
    def function(tokens):
        with torch.autocast("cpu"):
            return attention(tokens, tokens, tokens)

    tokens = normal(2, 6, 2, 8, dtype=torch.float32, grad=True)
    results = with_gradients(compiled(function), tokens)
    assert results[0].dtype == torch.bfloat16
    assert_close(results[0], function(tokens))


@pytest.mark.parametrize("shape", [(2,), (3, 2)], ids=["by head", "by sequence"])
def test_slopes_of_a_fixed_size_meet_symbolic_heads(shape):
    slopes = torch.nn.Parameter(torch.rand(shape), requires_grad=False)  # static, as a module's buffer is

    def function(tokens):
        return attention(tokens, tokens, tokens, biases.LowerTriangularMask() + biases.ALiBi(slopes))

    tokens = normal(3, 6, 2, 8)
    assert_close(compiled(function)(tokens), function(tokens))


def test_siblings_and_out():
    def function(query, key, value, buffer):
        attn.memory_efficient_attention_forward(query, key, value, out=buffer)
        out, lse = attn.memory_efficient_attention_forward_requires_grad(query, key, value)
        return attn.memory_efficient_attention_backward(buffer, out, lse, query, key, value)

    inputs, buffers = qkv(), qkv()[:2]
    assert_close(compiled(function)(*inputs, buffers[0]), function(*inputs, buffers[1]))
    assert_close(*buffers)


def test_vmap_inside_a_compiled_function():
    inputs = qkv(3, 2, 6, 2, 8, grad=True)
    function = torch.vmap(attention)
    assert_close(with_gradients(compiled(function, dynamic=False), *inputs), with_gradients(function, *inputs))


def test_per_sample_gradients_inside_a_compiled_function():
    function = torch.vmap(torch.func.grad(lambda *tensors: loss_of(every_extra(*tensors)), argnums=(0, 1, 2, 3, 4)))
    inputs = [torch.stack(pair).detach() for pair in zip(extras(), extras(), strict=True)]
    assert_close(compiled(function, dynamic=False)(*inputs), function(*inputs))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_checkpointed_dropout_is_the_same_in_both_passes(device, backend):
    def function(query, key, value):
        return checkpoint(functools.partial(attention, p=0.3), query, key, value, use_reentrant=False)

    # With V the identity, the output is the weights that dropout left.
    query, key, grad = qkv(1, 64, 1, 64, device=device)
    identity = torch.eye(64).to(query).view(query.shape).clone().requires_grad_()
    function = compiled(function, backend=backend)
    weights = function(4 * query, key, identity)
    weights.backward(grad)
    assert 0.25 < (weights == 0).double().mean() < 0.35
    assert_close(identity.grad[0, :, 0], weights[0, :, 0].T @ grad[0, :, 0])
    assert not torch.equal(function(4 * query, key, identity), weights)


@pytest.mark.gpu
def test_inductor_trains_like_eager():
    def function(fused):
        return attention(*fused.unbind(2), biases.LowerTriangularMask()).flatten(2) * 2

    for length in (33, 100):
        fused = normal(2, length, 3, 2, 64, device="cuda", grad=True)
        assert_close(with_gradients(compiled(function, backend="inductor"), fused), with_gradients(function, fused))


class Extras(torch.nn.Module):
    def forward(self, query, key, value, bias, sinks):
        return every_extra(query, key, value, biases.LowerTriangularMask().add_bias(bias), sinks)


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_for_inference_can_be_saved_and_trained(strict):
    length = torch.export.Dim("length", max=4096)
    dynamic = [{1: length}] * 3 + [{1: length, 2: length}, None]
    program = torch.export.export(Extras(), tuple(t.detach() for t in extras()), dynamic_shapes=dynamic, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    inputs = extras(9)
    module = torch.export.load(file).module()
    assert_close(with_gradients(module, *inputs), with_gradients(Extras(), *inputs))
    with torch.no_grad(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(module, tuple(inputs), tuple(inputs))


def test_fake_results_match_real_ones():
    query, key, value, bias, sinks = extras()
    query = query.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    flat = flatten(make_call(query, key, value, bias, 0.0, None, None, None, None, sinks, True))
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(library.forward_op, flat, test_utils=checks)
    out, lse, residual = library.forward_op(*flat)
    torch.library.opcheck(
        library.backward_op, (query.new_ones(out.shape), lse, out, lse, residual, *flat), test_utils=checks
    )
    assert torch.autograd.grad(loss_of(out), query)[0].is_contiguous()


def test_a_nested_region_may_be_called_twice():
    @torch.compiler.nested_compile_region
    def layer(x):
        return attention(x, x, x, biases.LowerTriangularMask())

    x = normal(2, 9, 3, 8)
    assert_close(compiled(lambda x: layer(layer(x)))(x), layer(layer(x)))


@pytest.mark.parametrize(("backend", "budget"), [("aot_eager", 0.0), ("aot_eager", 0.5), ("inductor", 0.0)])
@pytest.mark.parametrize("device", DEVICES)
def test_dropout_under_an_activation_memory_budget(backend, budget, device):
    """The output is linear in V, so the two sums agree if both passes drop the same weights."""
    torch.manual_seed(0)
    query, key, value, dout = torch.randn(4, 1, 32, 2, 16, device=device)
    value.requires_grad_()
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        run = torch.compile(lambda *x: 2 * attn.memory_efficient_attention(*x, p=0.5), backend=backend, fullgraph=True)
        out = run(query, key, value)
        out.backward(dout)
    torch.testing.assert_close((value.grad * value).sum(), (out * dout).sum(), rtol=1e-3, atol=1e-3)
