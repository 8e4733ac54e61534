"""Rows whose whole bias is a huge fill, in merges and in backward passes run by hand."""

import contextlib

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import attn
from attn.cache import tree_attention
from attn.integrations.xformers.ops.fmha import merge_training
from tests.harness import DEVICE

LOWEST = torch.finfo(torch.float32).min
PADDED = 4  # rows
CUTS = slice(0, 2), slice(2, 9), slice(9, 32)
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}
attention, partial = attn.memory_efficient_attention, attn.memory_efficient_attention_partial
fills = pytest.mark.parametrize("fill", [LOWEST, -1e9, 1e30])


def inputs(fill=LOWEST, heads=(2,), device=DEVICE):
    query, key, value, dout = torch.randn(4, 2, 32, *heads, 16, device=device)
    bias = torch.randn(32, 32, device=device)
    bias[:PADDED] = fill
    return query, key, value, bias, dout


def parts(query, key, value, bias, **options):
    return zip(*[partial(query, key[:, cut], value[:, cut], bias[:, cut], **options) for cut in CUTS], strict=True)


def merged(query, key, value, bias, sinks=None):
    results = [partial(query, key[:, cut], value[:, cut], bias[:, cut]) for cut in CUTS]
    return attn.merge_attentions([out for out, _ in results], [lse for _, lse in results], sinks=sinks)[0]


def by_autograd(function, query, key, value, bias, dout):
    leaves = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    out = function(*leaves, bias)
    return out, *torch.autograd.grad(out, leaves, dout)


def assert_refused(function, expected):
    """`function` gives [B, M, ...], of which only the padded rows cannot be known."""
    if expected.is_cpu:
        with pytest.raises(ValueError, match="huge fill"):
            function()
    else:
        assert_padded_rows_are_nan(function(), expected)


def assert_padded_rows_are_nan(result, expected):
    assert result[:, :PADDED].isnan().all()
    assert_close(result[:, PADDED:], expected[:, PADDED:], **TOLERANCE)


@fills
@pytest.mark.parametrize("heads", [(), (2,), (2, 3)])
def test_merged_parts_and_their_gradients(fill, heads):
    given = inputs(fill, heads)
    results = by_autograd(merged, *given)
    assert_close(results, by_autograd(attention, *given), **TOLERANCE)
    assert_close(results[0][:, 0], given[2].mean(1), **TOLERANCE)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("op", ["reference", "triton_tiled", "split_k"])
def test_every_backend_gives_parts_that_merge(op, mode):
    if op != "reference":
        pytest.importorskip("triton")
    query, key, value, bias, _ = inputs(heads=(1,))
    query, bias = query[:, :8], bias[:8]
    for _ in range(2):  # the second call follows the plan of the first
        with mode():
            out, _ = attn.merge_attentions(*parts(query, key, value, bias, op=op))
        assert_close(out, attention(query, key, value, bias), **TOLERANCE)


def test_a_part_that_was_split_among_programs():
    pytest.importorskip("triton")
    query, (key, value) = torch.randn(1, 1, 1, 16, device=DEVICE), torch.randn(2, 1, 2048, 1, 16, device=DEVICE)
    bias, cuts = torch.full((2048,), LOWEST, device=DEVICE), (slice(0, 2000), slice(2000, None))
    results = [partial(query, key[:, cut], value[:, cut], bias[cut], op="split_k") for cut in cuts]
    assert_close(attn.merge_attentions(*zip(*results, strict=True))[0][:, 0], value.mean(1), **TOLERANCE)


def test_merging_one_part_at_a_time_from_nothing():
    query, key, value, bias, dout = given = inputs()
    out, lse = torch.zeros_like(query), torch.full((2, 2, 32), -torch.inf, device=DEVICE)
    for part, part_lse in zip(*parts(query, key, value, bias), strict=True):
        out, lse = attn.merge_attentions([out, part], [lse, part_lse])
    expected = by_autograd(attention, *given)
    assert_close(out, expected[0], **TOLERANCE)
    cut = CUTS[1]
    gradients = attn.attention_backward(dout, out, lse, query, key[:, cut], value[:, cut], bias[:, cut])
    assert_close(gradients[1:3], [gradient[:, cut] for gradient in expected[2:]], **TOLERANCE)


@pytest.mark.parametrize("sink", [0.5, LOWEST])
def test_sinks(sink):
    query, key, value, bias, dout = inputs()
    sinks = torch.full((2,), sink, device=DEVICE, requires_grad=True)
    expected = attention(query, key, value, bias, sinks=sinks)
    results = (
        (out, *torch.autograd.grad(out, sinks, dout)) for out in (merged(query, key, value, bias, sinks), expected)
    )
    result, expected = results
    assert_close(result, expected, **TOLERANCE)
    out, lse = attn.memory_efficient_attention_forward_requires_grad(query, key, value, bias, sinks=sinks)
    for each in (lse, lse.clone()):
        dsinks = attn.attention_backward(dout, out, each, query, key, value, bias, sinks=sinks).dsinks
        assert_close(dsinks, expected[1], **TOLERANCE)


def test_views_of_the_parts():
    given = inputs()[:4]
    outs, lses = parts(*given)
    out, _ = attn.merge_attentions([out[1:, 2:] for out in outs], [lse.detach()[1:, :, 2:] for lse in lses])
    assert_close(out, attention(*given)[1:, 2:], **TOLERANCE)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("how", ["stacked", "one copied", "overwritten"])
def test_parts_that_lost_their_residual_are_refused(how, mode):
    given = inputs()[:4]
    with mode():
        outs, lses = parts(*given)
        if how == "overwritten":
            lses[0][:].copy_(lses[0].clone())
        lses = {"stacked": torch.stack(lses), "one copied": [lses[0].clone(), *lses[1:]]}.get(how, lses)
        assert_refused(lambda: attn.merge_attentions(outs, lses)[0], attention(*given))


def test_a_part_that_outweighs_the_others_needs_no_residual():
    query, key, value, bias, _ = inputs()
    bias[0, CUTS[0]], bias[1, CUTS[1]], bias[2, CUTS[2]], bias[3, 2:] = -1e9, 1e9, 0, -torch.inf
    outs, lses = parts(query, key, value, bias)
    assert_close(attn.merge_attentions(outs, torch.stack(lses))[0], attention(query, key, value, bias), **TOLERANCE)


def test_ordinary_rows_have_the_same_bits_with_or_without_residuals():
    outs, lses = parts(*inputs(fill=0)[:4])
    assert_close(attn.merge_attentions(outs, lses), attn.merge_attentions(outs, torch.stack(lses)), rtol=0, atol=0)


def test_compiled_and_transformed():
    given = inputs(device="cpu")
    expected = by_autograd(attention, *given)
    compiled = torch.compile(merged, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(by_autograd(compiled, *given), expected, **TOLERANCE)
    with torch.inference_mode():
        assert_close(compiled(*given[:4]), expected[0], **TOLERANCE)
    mapped = torch.vmap(merged, (0, 0, 0, None))(*(tensor[:, None] for tensor in given[:3]), given[3])
    assert_close(mapped[:, 0], expected[0], **TOLERANCE)


def test_compiled_code_that_writes_to_an_lse_gets_nan():
    def overwriting(query, key, value, bias):
        first, second = [partial(query, key[:, cut], value[:, cut], bias[:, cut]) for cut in (slice(2), slice(2, 32))]
        first[1].mul_(1)
        return attn.merge_attentions([first[0], second[0]], [first[1], second[1]])[0]

    given = inputs(device="cpu")[:4]
    result = torch.compile(overwriting, backend="aot_eager", fullgraph=True)(*given)
    assert_padded_rows_are_nan(result, attention(*given))


@fills
@pytest.mark.parametrize("heads", [(), (2, 3)])
@pytest.mark.parametrize("passed", [lambda lse: lse, torch.clone], ids=["as it came", "copied"])
def test_a_backward_pass_by_hand(fill, heads, passed):
    *given, dout = inputs(fill, heads)
    out, lse = attn.memory_efficient_attention_forward_requires_grad(*given)
    gradients = attn.memory_efficient_attention_backward(dout, out, passed(lse), *given)
    assert_close(gradients, by_autograd(attention, *given, dout)[1:], **TOLERANCE)


def test_a_backward_pass_by_hand_over_some_keys_with_a_copied_lse():
    query, key, value, bias, dout = inputs()
    cut = CUTS[1]

    def by_hand():
        out, lse = attn.memory_efficient_attention_forward_requires_grad(query, key, value, bias)
        return attn.attention_backward(dout, out, lse.clone(), query, key[:, cut], value[:, cut], bias[:, cut])

    def assert_right():
        assert_close(by_hand().dv, by_autograd(attention, query, key, value, bias, dout)[3][:, cut], **TOLERANCE)

    out, lse = attn.memory_efficient_attention_forward_requires_grad(query, key, value, bias)
    exact = attn.attention_backward(dout, out, lse, query, key[:, cut], value[:, cut], bias[:, cut])
    assert_refused(lambda: by_hand().dq, exact.dq)
    bias[:2, 0], dout[:, 2:PADDED] = -1e9, 0  # rows in which these keys weigh nothing, and rows that the loss ignores
    assert_right()
    bias[:PADDED] = 0
    assert_right()


@pytest.mark.parametrize("op", ["reference", "triton_tiled"])
def test_a_backward_pass_that_cannot_raise_gives_nan_in_just_those_rows(op):
    if op != "reference":
        pytest.importorskip("triton")
    query, key, value, bias, dout = inputs(heads=(1,))
    bias[1:PADDED, :9], bias[1:PADDED, 9:], bias[0] = LOWEST, -torch.inf, 0
    out, lse = attn.memory_efficient_attention_forward_requires_grad(query, key, value, bias, op=op)
    for keys, unknown in ((9, []), (5, [1, 2, 3])):
        given = query, key[:, :keys], value[:, :keys], bias[:, :keys]
        expected = attn.attention_backward(dout, out, lse, *given, op=op).dq
        expected[:, unknown] = torch.nan
        with FlopCounterMode(display=False):  # under a mode the host does not look, as on a GPU
            dq = attn.attention_backward(dout, out, lse.clone(), *given, op=op).dq
        assert_close(dq, expected, equal_nan=True, **TOLERANCE)


def test_tree_attention():
    query, key, value, bias, _ = inputs()
    prefix = attn.bias.SequenceMask() + bias[:, 2:]
    out = tree_attention(query, key[:, :2], value[:, :2], key[:, 2:], value[:, 2:], bias[:, :2], prefix)
    assert_close(out, attention(query, key, value, bias), **TOLERANCE)


def test_xformers_partials_whose_rows_were_rearranged():
    def reversed_rows(query, key, value, bias):
        part = merge_training.memory_efficient_attention_partial_autograd
        partials = [part(query.flip(1), key[:, cut], value[:, cut], bias[:, cut].flip(0)) for cut in CUTS]
        return merge_training.merge_attentions_autograd(*(each.apply(lambda x: x.flip(1)) for each in partials))

    given = inputs()
    assert_close(by_autograd(reversed_rows, *given), by_autograd(attention, *given), **TOLERANCE)
