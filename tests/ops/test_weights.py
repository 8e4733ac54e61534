"""`attention_weights` against the oracle's probabilities."""

import math

import pytest
import torch

import attn
from attn import attention_weights
from tests.api.plain import assert_close, loss_of, normal, qkv
from tests.harness import DEVICE
from tests.ops.textbook import CASES, Pair, assert_near


def ours(pair, tensors, **options):
    keywords = {name: value for name, value in pair.keywords(*tensors).items() if name not in ("value", "p")}
    weights = attention_weights(**keywords | options)
    last = 1 if options.get("sum_rows") else 2
    return weights.reshape(weights.shape[0], pair.case.heads, *weights.shape[-last:])


def exact(pair, tensors, rows):
    """The weights of `rows` by column, and their sums by row of K."""
    case = pair.case
    (batch, queries), (key_batch, keys) = case.query_shape, case.key_shape
    times = torch.bincount(torch.arange(queries)[rows], minlength=queries).to(DEVICE)
    weights = torch.zeros(batch, case.heads, queries, case.columns, dtype=torch.float64, device=DEVICE)
    sums = weights.new_zeros(key_batch, case.heads, keys)
    for sequence, part in pair.parts(*tensors):
        own, columns = (slice(span.start, span.stop) for span in (sequence.rows, sequence.columns))
        weights[sequence.batch, :, own, columns] = part.weights[..., :-1]
        summed = (part.weights[..., :-1] * times[own, None]).sum(2)
        sums[slice(0, 1) if case.paged else sequence.batch, :, sequence.slots] += summed
    return weights[:, :, rows], sums


@pytest.mark.parametrize("rows", [slice(None), [-1, 3, 14, 3, 0]], ids=["all", "some"])
@pytest.mark.parametrize("name", CASES)
def test_weights_sums_and_their_gradients(name, rows):
    pair = Pair(CASES[name])
    tensors = [tensor.requires_grad_() for tensor in pair.tensors]
    found = ours(pair, tensors, rows=rows), ours(pair, tensors, rows=rows, sum_rows=True)
    expected = exact(pair, tensors, rows)
    assert_near(found, expected)
    assert_near(*(torch.autograd.grad(loss_of(each), tensors, materialize_grads=True) for each in (found, expected)))


def test_weights_times_values_are_attention():
    query, key, value = qkv(2, 9, 2, 8, device=str(DEVICE), dtype=torch.bfloat16)
    weights = attention_weights(query, key)
    assert (weights.dtype, attention_weights(query, key, sum_rows=True).dtype) == (torch.bfloat16, torch.float32)
    assert_close((weights @ value.transpose(1, 2)).transpose(1, 2), attn.memory_efficient_attention(query, key, value))


def test_a_row_under_a_huge_fill_is_uniform():
    query, key, _ = qkv(1, 5, 1, 8, dtype=torch.float32)
    bias = torch.tensor([torch.finfo(torch.float32).min, -math.inf, 0, 0, 0])[:, None]
    assert_close(attention_weights(query, key, bias, rows=[0, 1])[0, 0], torch.tensor([[0.2] * 5, [0.0] * 5]))


def test_a_quantized_key():
    query, key, _ = qkv(2, 9, 2, 32, dtype=torch.float32)
    codes = attn.QuantizedKV.quantize(key, "int8")
    assert_close(attention_weights(query, codes), attention_weights(query, codes.dequantize(torch.float32)))


def test_nothing_to_weigh():
    query, key = normal(2, 3, 2, 8), normal(2, 0, 2, 8)
    assert attention_weights(query, key).shape == (2, 2, 3, 0)
    assert attention_weights(query, query, rows=[]).shape == (2, 2, 0, 3)
    assert torch.equal(attention_weights(key, query, sum_rows=True), query.new_zeros(2, 2, 3))


@pytest.mark.parametrize("rows", [[5], [-6], torch.tensor([0.0]), torch.tensor([[0]]), [True], 3, "all"])
def test_bad_rows(rows):
    with pytest.raises(ValueError, match="rows"):
        attention_weights(*qkv(1, 5, 2, 8)[:2], rows=rows)


def test_transforms_and_compilers():
    class Weights(torch.nn.Module):
        def forward(self, query, key):
            return attention_weights(query, key, attn.bias.LowerTriangularMask(), rows=slice(-2, None))

    def plain(query, key):
        scores = torch.einsum("bmhk,bnhk->bhmn", query, key) * 8**-0.5
        return (scores + torch.full((5, 5), -math.inf).triu(1)).softmax(-1)[:, :, -2:]

    query, key, tangent = qkv(1, 5, 2, 8)
    for transform in (
        lambda function: torch.func.jvp(function, (query, key), (tangent, query)),
        lambda function: torch.func.jacrev(function, 1)(query, key),
        lambda function: torch.vmap(function, (0, None))(torch.stack([query, tangent]), key),
    ):
        assert_close(transform(Weights()), transform(plain))
    assert_close(torch.export.export(Weights(), (key, query)).module()(query, key), plain(query, key))
    compiled = torch.compile(Weights(), backend="aot_eager", fullgraph=True, dynamic=True)
    key.requires_grad_()
    assert_close(*(torch.autograd.grad(loss_of(function(query, key)), key) for function in (compiled, plain)))
    with torch.inference_mode():
        assert_close(Weights()(query, key), plain(query, key))
