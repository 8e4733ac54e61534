import math

import pytest
import torch

import attn
from tests.api.plain import assert_close, normal, plain_attention, qkv, with_gradients


def in_parts(query, key, value, sinks=None):
    shards = zip(key.tensor_split([3, 3], 1), value.tensor_split([3, 3], 1), strict=True)  # the second is empty
    outs, lses = zip(*(attn.memory_efficient_attention_partial(query, *shard) for shard in shards), strict=True)
    return attn.merge_attentions(outs, lses, sinks=sinks)


@pytest.mark.parametrize("heads", [(), (3,), (2, 3)])
def test_merged_parts_equal_the_whole_with_sinks_counted_once(heads):
    def whole(query, key, value, sinks):
        return attn.memory_efficient_attention(query, key, value, sinks=sinks, return_lse=True)

    inputs = *qkv(2, 7, *heads, 8, grad=True), normal(math.prod(heads), grad=True)
    assert_close(with_gradients(in_parts, *inputs), with_gradients(whole, *inputs))


def test_stacked_parts_and_dtypes():
    outs, lses = normal(3, 2, 5, 4, 8, dtype=torch.bfloat16), normal(3, 2, 4, 5, dtype=torch.float32)
    out, lse = attn.merge_attentions(outs, lses)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert out.is_contiguous() and lse.is_contiguous()
    assert_close(lse, lses.logsumexp(0))

    wide, no_lse = attn.merge_attentions(list(outs), list(lses), write_lse=False, output_dtype=torch.float32)
    assert no_lse is None
    assert_close(wide, (lses.softmax(0).mT[..., None] * outs).sum(0))


@pytest.mark.parametrize("compiled", [False, True])
def test_empty_parts_weigh_nothing_whatever_they_hold(compiled):
    merge = torch.compile(attn.merge_attentions, backend="aot_eager", fullgraph=True, disable=not compiled)
    outs = torch.tensor([[math.nan, math.nan], [math.inf, 3]]).view(2, 1, 2, 1, 1).requires_grad_()
    lses = torch.tensor([[-math.inf, -math.inf], [-math.inf, 2]]).view(2, 1, 1, 2).requires_grad_()
    out, lse = merge(outs, lses)
    assert (out.flatten().tolist(), lse.flatten().tolist()) == ([0, 3], [-math.inf, 2])
    gradients = torch.autograd.grad((out, lse), (outs, lses), (torch.ones_like(out), torch.ones_like(lse)))
    assert [gradient.flatten().tolist() for gradient in gradients] == [[0, 0, 0, 1], [0, 0, 0, 1]]


def test_first_and_second_derivatives():
    def merge(outs, lses, sinks):
        return attn.merge_attentions(outs, lses, sinks=sinks)

    inputs = normal(2, 1, 2, 2, 3, grad=True), normal(2, 1, 2, 2, grad=True), normal(2, grad=True)
    assert torch.autograd.gradcheck(merge, inputs)
    assert torch.autograd.gradgradcheck(merge, inputs)


def test_compiles_and_maps():
    inputs = qkv(2, 7, 2, 8, grad=True)
    expected = with_gradients(plain_attention, *inputs)
    assert_close(with_gradients(torch.compile(in_parts, backend="aot_eager", fullgraph=True), *inputs), expected)

    def mapped(*tensors):
        return [result[:, 0] for result in torch.vmap(in_parts)(*(tensor[:, None] for tensor in tensors))]

    assert_close(with_gradients(mapped, *inputs), expected)


OUT, LSE = torch.zeros(2, 5, 4, 8), torch.zeros(2, 4, 5)


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "attn_split must hold at least one part"),
        ([OUT, OUT[:1]], [LSE, LSE], r"attn_split\[1\] must have shape \[2, 5, 4, 8\], not \[1, 5, 4, 8\]"),
        ([OUT, OUT], [LSE], r"lse_split must have shape \[2, 2, 4, 5\], not \[1, 2, 4, 5\]"),
        ([OUT], [LSE.mT], r"lse_split must have shape \[1, 2, 4, 5\], not \[1, 2, 5, 4\]"),
        ([OUT], [None], r"lse_split\[0\] must be a tensor"),
        ([OUT], [LSE.to("meta")], "lse_split is on meta"),
        (OUT[0], LSE, r"attn_split must hold .* not shape \[5, 4, 8\]"),
        (OUT[None].int(), LSE[None], "attn_split must be .* not torch.int32"),
    ],
)
def test_bad_parts(outs, lses, message):
    with pytest.raises(ValueError, match=message):
        attn.merge_attentions(outs, lses)
