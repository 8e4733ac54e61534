"""Forward mode, and derivatives of derivatives."""

import functools
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import jvp as by_reverse_mode
from torch.func import grad, jacfwd, jacrev, jvp
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import attn
from attn import dispatch
from attn import memory_efficient_attention as attention
from attn.backends.reference import formulas
from tests.api.plain import assert_close, loss_of, normal, plain_attention, qkv
from tests.harness import BACKENDS, DEVICE, GPU
from tests.harness.catalogue import LARGE, SMALL
from tests.ops.textbook import CASES, SCORE_MOD, Pair, assert_near


def ours(query, key, value, bias=None, sinks=None):
    return attention(query, key, value, bias, sinks=sinks, return_lse=True)


def small_inputs():
    return *qkv(1, 3, 2, 2), normal(3, 3), normal(2)


def penalty_gradients(function, tensors):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    first = torch.autograd.grad(loss_of(function(*tensors)), tensors, create_graph=True)
    return torch.autograd.grad(loss_of(first), tensors, materialize_grads=True)


@pytest.mark.parametrize("name", CASES)
def test_gradient_penalty(name):
    pair = Pair(CASES[name])
    assert_near(penalty_gradients(pair.ours, pair.tensors), penalty_gradients(pair.exact, pair.tensors))


@pytest.mark.parametrize("name", ["causal", "everything_packed"])
def test_hessian_vector_product_in_bfloat16(name):
    pair = Pair(SMALL[name])

    def product(function):
        tensors = [tensor.detach().requires_grad_() for tensor in pair.tensors]
        first = torch.autograd.grad(function(*tensors)[0], tensors, pair.inputs.dout, create_graph=True)
        return torch.autograd.grad(first, tensors, pair.like(tensors, 1))

    assert_near(product(pair.ours), product(pair.exact), torch.bfloat16)


@pytest.mark.parametrize("name", CASES)
def test_tangents(name):
    pair = Pair(CASES[name])
    tangents = pair.like(pair.tensors, 1)
    assert_near(jvp(pair.ours, pair.tensors, tangents)[1], by_reverse_mode(pair.exact, pair.tensors, tangents)[1])


KERNEL_CASES = {
    name: SMALL[name]
    for name in ("causal", "negative_offset", "everything_packed", "everything_paged", "five_dimensions_expanded")
}
KERNEL_CASES |= {
    name: SMALL[name] for name in ("float32", "head_dim_128", "head_dim_192_value_dim_128", "head_dim_256")
}
if not GPU:  # the interpreter pays for each tile
    KERNEL_CASES = {
        name: case.but(queries=(9, 3), keys=(35, 5), heads=2, kv_heads=1) if case.packed else case.but(queries=35)
        for name, case in KERNEL_CASES.items()
    }
else:
    for name in ("causal_4k", "none_128", "two_sided_window"):
        KERNEL_CASES[f"large_{name}"] = LARGE[name].but(batch=1, heads=1 if "4k" in name else 2)
needs_triton = pytest.mark.skipif("triton_tiled" not in BACKENDS, reason="needs Triton")


def assert_kernel_is_right(case, varied=None):
    pair = Pair(case, None if GPU else ("triton_tiled", "reference"))
    varied = [pair.names.index(name) for name in varied or pair.names]
    primals = tuple(pair.tensors[index] for index in varied)

    def tangents(function, push):
        def partial(*given):
            return function(*(dict(enumerate(pair.tensors)) | dict(zip(varied, given, strict=True))).values())

        return push(partial, primals, pair.like(primals, 1))[1]

    with dispatch.recording() as launches:
        found = tangents(pair.ours, jvp)
    assert [launch.implementation for launch in launches if launch[0] == "tangent"] == ["triton_tangent"]
    assert_near(found, tangents(pair.exact, by_reverse_mode), case.dtype)


@needs_triton
@pytest.mark.parametrize("name", KERNEL_CASES)
def test_the_kernel(name):
    assert_kernel_is_right(KERNEL_CASES[name])


@needs_triton
@pytest.mark.parametrize("varied", ["query", "key", "value", "bias", "sinks"])
def test_the_kernel_with_one_tangent(varied):
    assert_kernel_is_right(SMALL["sinks"].but(queries=30, heads=1, bias="qk"), [varied])


@needs_triton
def test_the_kernel_with_blocks_and_a_score_mod():
    case = SMALL["causal"].but(heads=1, blocks="qk", block_size=(16, 24), rule="j != 3", score_mod=SCORE_MOD, bias="k")
    assert_kernel_is_right(case, ["query", "key", "value", "bias"])


def scalar(function):
    return lambda *tensors: loss_of(function(*tensors))


def pushed(function):
    return lambda *tensors: jvp(function, tensors, tuple(tensor.cos() for tensor in tensors))[1]


def vectorized_jacobian(function):
    return lambda *xs: torch.autograd.functional.jacobian(function, xs, create_graph=True, vectorize=True)[1]


ALL = tuple(range(5))
COMPOSITIONS = {
    "jacfwd": lambda function: jacfwd(function, ALL),
    "vmap of jvp": lambda function: lambda *xs: torch.vmap(pushed(function))(*(torch.stack([x, -x]) for x in xs)),
    "jvp of vmap": lambda function: lambda *xs: pushed(torch.vmap(function))(*(torch.stack([x, -x]) for x in xs)),
    "grad of jvp": lambda function: grad(scalar(pushed(function)), ALL),
    "jvp of grad": lambda function: pushed(grad(scalar(function), ALL)),
    "jvp of jvp": lambda function: pushed(pushed(function)),
    "grad of grad": lambda function: grad(scalar(grad(scalar(function), ALL)), ALL),
    "third order": lambda function: grad(scalar(pushed(grad(scalar(function), ALL))), ALL),
    "hessian": lambda function: torch.func.hessian(scalar(function), 1),
    "jacrev of jacrev": lambda function: jacrev(jacrev(scalar(function), 3), 0),
    "vectorized hessian": lambda f: lambda *xs: torch.autograd.functional.hessian(scalar(f), xs, vectorize=True),
    "penalty on a jacobian": lambda f: lambda *xs: penalty_gradients(vectorized_jacobian(f), xs),
    "hvp": lambda function: lambda *xs: torch.autograd.functional.hvp(scalar(function), xs, xs),
    "linearize": lambda function: lambda *xs: torch.func.linearize(function, *xs)[1](*xs),
    "checkpoint": lambda f: lambda *xs: penalty_gradients(functools.partial(checkpoint, f, use_reentrant=False), xs),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_transforms_compose(name):
    inputs = small_inputs()
    assert_close(COMPOSITIONS[name](ours)(*inputs), COMPOSITIONS[name](plain_attention)(*inputs))


@pytest.mark.parametrize("name", ["grad of jvp", "jvp of grad"])
def test_transforms_compile(name):
    inputs = small_inputs()
    torch.compiler.reset()
    compiled = torch.compile(COMPOSITIONS[name](ours), backend="aot_eager", fullgraph=True)
    assert_close(compiled(*inputs), COMPOSITIONS[name](plain_attention)(*inputs))


def test_dual_tensors_with_a_differentiable_primal_and_tangent():
    inputs = [tensor.requires_grad_() for tensor in small_inputs()]

    def results(function):
        with forward_ad.dual_level():
            out, _ = function(*(forward_ad.make_dual(tensor, tensor.cos()) for tensor in inputs))
            (gradient,) = torch.autograd.grad(loss_of(out), inputs[0], retain_graph=True)
            primal, tangent = forward_ad.unpack_dual(out)
            return (
                tangent,
                forward_ad.unpack_dual(gradient).tangent,
                torch.autograd.grad(loss_of(primal * tangent), inputs),
            )

    def plain(query, key, value, bias, sinks):  # torch cannot differentiate the tangent of `logsumexp`
        terms = (torch.einsum("bmhk,bnhk->bhmn", query, key) * 2**-0.5 + bias).exp()
        return torch.einsum("bhmn,bnhk->bmhk", terms / (terms.sum(-1, True) + sinks[:, None, None].exp()), value), None

    assert_close(results(ours), results(plain))


def test_a_consistency_step_runs_only_fused_passes():
    query, key, value = qkv(grad=True)
    with dispatch.recording() as launches:
        out, tangent = jvp(attention, (query, key, value), (value, query, key))
        (out - tangent.detach()).square().sum().backward()
    assert [direction for direction, _ in launches] == ["forward", "tangent", "backward"]


def test_two_biases_and_merged_parts():
    def merged(query, key, value, by_row, by_key):
        parts = [
            attn.memory_efficient_attention_partial(
                query, key[:, keys], value[:, keys], attn.bias.SequenceMask() + by_row + by_key[keys]
            )
            for keys in (slice(2), slice(2, None))
        ]
        return attn.merge_attentions(*zip(*parts, strict=True))

    def plain(query, key, value, by_row, by_key):
        return plain_attention(query, key, value, by_row + by_key)

    inputs = *qkv(1, 5, 2, 4), normal(5, 1), normal(5)
    for composition in ("grad of grad", "grad of jvp"):
        assert_close(COMPOSITIONS[composition](merged)(*inputs), COMPOSITIONS[composition](plain)(*inputs))


def test_a_captured_tensor_under_transforms():
    def scored(query, key, value, bias, sinks):
        return attention(query, key, value, sinks=sinks, score_mod=lambda score, b, h, i, j: score + bias[i, j].sin())

    def plain(query, key, value, bias, sinks):
        return plain_attention(query, key, value, bias.sin(), sinks)[0]

    inputs = small_inputs()
    for composition in ("jacfwd", "grad of jvp", "jvp of grad", "hvp"):
        assert_close(COMPOSITIONS[composition](scored)(*inputs), COMPOSITIONS[composition](plain)(*inputs))


def test_a_top_k_mask():
    indices = torch.tensor([[0, 4, 4], [-1, 2, 9], [3, 1, 0], [1, -1, -1]]).view(1, 2, 2, 3).repeat(1, 2, 1, 1)
    counts = (indices[..., None] == torch.arange(5)).sum(-2).transpose(1, 2).repeat_interleave(2, 1).double()
    inputs = normal(1, 4, 4, 2), normal(1, 5, 2, 2), normal(1, 5, 2, 2), normal(4, 5), normal(4)

    def sparse(query, key, value, bias, sinks):
        return ours(query, key, value, attn.bias.TopKMask(indices) + bias, sinks)

    def plain(query, key, value, bias, sinks):
        return plain_attention(query, key, value, bias + counts.log(), sinks)

    for composition in ("jacfwd", "grad of grad"):
        assert_close(COMPOSITIONS[composition](sparse)(*inputs), COMPOSITIONS[composition](plain)(*inputs))


@pytest.mark.parametrize("keys", [0, 3])
def test_rows_that_see_nothing(keys):
    query, key, sinks = normal(1, 3, 2, 4), normal(1, keys, 2, 4), normal(2)
    hidden = torch.full((keys,), -math.inf, dtype=torch.float64)
    out, lse = jvp(lambda query, sinks: ours(query, key, key, hidden, sinks), (query, sinks), (query, sinks))[1]
    assert_close((out, lse), (torch.zeros_like(out), sinks[None, :, None].expand(1, 2, 3)))
    (found,) = penalty_gradients(lambda query: attention(query, key, key, hidden), [query])
    assert torch.equal(found, torch.zeros_like(query))


def test_what_has_no_tangent_says_so():
    query, key, value = qkv(1, 4, 2, 32, dtype=torch.float32)
    (out, lse), codes = ours(query, key, value), attn.QuantizedKV.quantize(key, "int8")
    for name, function in {
        "out": lambda x: attention(x, key, value, out=torch.empty_like(key)),
        "QuantizedKV": lambda x: attention(x, *[codes] * 2),
        "slopes": lambda x: attention(query, key, value, attn.bias.ALiBi(x[0, 0, :, 0])),
        "by hand": lambda x: attn.attention_backward(x, out, lse, query, key, value).dq,
    }.items():
        with pytest.raises(NotImplementedError, match=name):
            jvp(function, (query,), (key,))


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize(
    "function",
    [
        lambda *tensors: pushed(functools.partial(attention, op="reference"))(*tensors),
        lambda *tensors: penalty_gradients(attention, tensors),
        lambda query, key, _: attn.attention_weights(query, key, sum_rows=True),
    ],
    ids=["tangent", "penalty", "sums"],
)
def test_tiles_grow_no_faster_than_the_length(function, monkeypatch):
    evaluate, sizes = formulas.evaluate, []

    def watched(*arguments):
        with Largest() as largest:
            evaluate(*arguments)
        sizes.append(largest.elements)

    monkeypatch.setattr(formulas, "evaluate", watched)
    for length in (256, 1024):
        function(*qkv(1, length, 1, 8, device=str(DEVICE), dtype=torch.float64))
    assert 0 < sizes[1] <= 4 * sizes[0]
