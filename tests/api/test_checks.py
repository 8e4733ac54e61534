"""Bad input gets an error that names the argument and the value, and never reaches a backend."""

import math

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import attn
from attn import dispatch

QUERY, KEY, LSE = torch.zeros(2, 3, 4, 8), torch.zeros(2, 5, 2, 8), torch.zeros(2, 4, 3)
ONE = torch.ones(())
PAGED = attn.bias.PagedBlockDiagonalPaddedKeysMask.from_seqlens(
    [3], [4], torch.zeros(1, 1, dtype=torch.int32), 4, device="cpu"
)


def keys(tensor):
    return {"key": tensor, "value": tensor}


BAD_ARGUMENTS = {
    "query must be a tensor, not list": {"query": [1.0]},
    "value must be a tensor, not NoneType": {"value": None},
    "key must be a dense tensor, not torch.sparse_coo": {"key": KEY.to_sparse()},
    r"must all be .*query is \[3, 8\]": {"query": torch.zeros(3, 8), **keys(torch.zeros(5, 8))},
    r"must all be .*key \[2, 5, 8\]": keys(torch.zeros(2, 5, 8)),
    "one dtype, not torch.float32, torch.float32 and torch.float16": {"value": KEY.half()},
    "float64, not torch.int32": {"query": QUERY.int(), **keys(KEY.int())},
    "one device, not cpu, meta and cpu": {"key": KEY.to("meta")},
    r"one batch size: .* key \[1, 5, 2, 8\]": keys(KEY[:1]),
    r"differ only in their head dim: .* value \[2, 4, 2, 8\]": {"value": KEY[:, :4]},
    r"same head dim: .* key \[2, 5, 2, 4\]": {"key": KEY[..., :4]},
    r"at least 1: .* value \[2, 5, 2, 0\]": {"value": KEY[..., :0]},
    r"must divide .* key \[2, 5, 3, 8\]": keys(torch.zeros(2, 5, 3, 8)),
    r"must divide .* key \[2, 5, 0, 8\]": keys(KEY[:, :, :0]),
    "number of groups": {"query": QUERY.view(2, 3, 2, 2, 8), **keys(KEY[:, :, None])},
    "at most 268435456 rows.*268435457": keys(KEY[:, :1].expand(2, 2**28 + 1, 2, 8)),
    r"pages of 4, .* not \[2, 8, 2, 8\]": {"query": QUERY[:1], **keys(torch.zeros(2, 8, 2, 8)), "attn_bias": PAGED},
    r"attn_bias of shape \[2, 3, 5\] .* \[2, 4, 3, 5\]": {"attn_bias": torch.zeros(2, 3, 5)},
    r"attn_bias of shape \[1, 1, 1, 3, 5\]": {"attn_bias": torch.ones(1, 1, 1, 3, 5, dtype=torch.bool)},
    "attn_bias.*int64": {"attn_bias": torch.zeros(3, 5, dtype=torch.int64)},
    "meta": {"attn_bias": torch.zeros(3, 5, device="meta")},
    "attn_bias.*str": {"attn_bias": "causal"},
    r"slopes must have shape \[4\] or \[2, 4\], not \[3\]": {"attn_bias": attn.bias.ALiBi(torch.ones(3))},
    "p must be between 0 and 1, not 1.5": {"p": 1.5},
    "p must be between 0 and 1, not nan": {"p": math.nan},
    "p must be a finite number, not None": {"p": None},
    "scale must be a finite number, not inf": {"scale": math.inf},
    "scale must be one real number, not torch.float32 of shape": {"scale": torch.ones(2)},
    r"scale must fit in float32.* not -1e\+39": {"scale": -1e39},
    "softcap must fit in float32.* not 1000": {"softcap": 10**400},
    "attn_bias.* the class LowerTriangularMask": {"attn_bias": attn.bias.LowerTriangularMask},
    "softcap must be positive or None, not 0": {"softcap": 0},
    r"sinks must have shape \[4\], not \[2\]": {"sinks": torch.zeros(2)},
    "sinks is on meta": {"sinks": torch.zeros(4, device="meta")},
    "output_dtype must be .* not 'float16'": {"output_dtype": "float16"},
    "output_dtype must be .* not torch.int8": {"output_dtype": torch.int8},
    "op must name one of .*'reference'.* not 'flash'": {"op": "flash"},
    r"pair, not \('reference',\)": {"op": ("reference",)},
    r"out must have shape \[2, 3, 4, 8\], not \[2, 5, 2, 8\]": {"out": KEY.clone()},
    "output_dtype is torch.float16, but out is torch.float32": {"out": QUERY.clone(), "output_dtype": torch.float16},
    "out must not be an expanded tensor": {"out": torch.zeros(8).expand(QUERY.shape)},
    "out must not share memory": {"out": QUERY},
    "out cannot be used .* requires_grad": {"out": QUERY.clone(), "sinks": torch.zeros(4, requires_grad=True)},
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_argument(message):
    with dispatch.recording() as launches, pytest.raises(ValueError, match=message):
        attn.memory_efficient_attention(**{"query": QUERY, **keys(KEY), **BAD_ARGUMENTS[message]})
    assert launches == []


@pytest.mark.parametrize(("own", "written"), [(slice(0, 3), slice(2, 5)), (slice(1, 4), slice(0, 3))])
def test_out_that_overlaps_the_query_by_some_rows_is_refused(own, written):
    buffer = torch.ones(2, 5, 4, 8)
    with pytest.raises(ValueError, match="out must not share memory with query"):
        attn.memory_efficient_attention(buffer[:, own], KEY, KEY, out=buffer[:, written])
    assert (buffer == 1).all()


SIDE_INPUTS = {
    "bias": ("attn_bias", lambda flat: {"attn_bias": flat[:15].view(3, 5)}),
    "keep": ("attn_bias", lambda flat: {"attn_bias": flat.view(torch.bool)[8:13]}),
    "slopes": ("attn_bias", lambda flat: {"attn_bias": attn.bias.ALiBi(flat[4:8])}),
    "lengths": (
        "attn_bias",
        lambda flat: {"attn_bias": attn.bias.SequenceMask(key_lengths=flat.view(torch.int32)[8:10])},
    ),
    "lengths beside sinks": (
        "attn_bias",
        lambda flat: {
            "attn_bias": attn.bias.SequenceMask(key_lengths=flat.view(torch.int32)[-2:]),
            "sinks": torch.ones(4),
        },
    ),
    "sinks": ("sinks", lambda flat: {"sinks": flat[-4:]}),
    "scale": ("the coefficients of key", lambda flat: {"key": attn.QuantizedKV(KEY.char(), "int8", flat[4])}),
    "shift": ("the coefficients of value", lambda flat: {"value": attn.QuantizedKV(KEY.char(), "int8", ONE, flat[4])}),
}


@pytest.mark.parametrize("op", [None, ["reference", None]], ids=["planned", "the long way"])
@pytest.mark.parametrize("kind", SIDE_INPUTS)
def test_out_that_overlaps_any_other_input_is_refused(kind, op):
    (name, make), out = SIDE_INPUTS[kind], torch.zeros_like(QUERY)
    arguments = {"query": QUERY, **keys(KEY), "op": op} | make(out.flatten())
    attn.memory_efficient_attention(**arguments, out=out.clone())
    with pytest.raises(ValueError, match=f"out must not share memory with {name}"):
        attn.memory_efficient_attention(**arguments, out=out)


@pytest.mark.parametrize(
    ("make", "ours"),
    [(causal_upper_left, "LowerTriangularMask"), (causal_lower_right, "LowerTriangularFromBottomRightMask")],
)
def test_torchs_causal_bias_is_refused_wherever_a_tensor_goes(make, ours):
    causal = attn.bias.LowerTriangularMask()
    for use in (lambda bias: attn.memory_efficient_attention(QUERY, KEY, KEY, bias), causal.__add__, causal.add_bias):
        with pytest.raises(ValueError, match=rf"{make.__name__}.* use attn\.bias\.{ours}"):
            use(make(3, 5))


@pytest.mark.parametrize("dim", range(5))
def test_out_may_be_interleaved_with_the_inputs(dim):
    query, key, value, out = torch.stack(list(torch.randn(4, 2, 3, 4, 8)), dim).unbind(dim)
    expected = attn.memory_efficient_attention(query, key, value)
    torch.testing.assert_close(attn.memory_efficient_attention(query, key, value, out=out), expected)


def test_explain_refuses_a_target_that_is_not_a_name():
    with pytest.raises(ValueError, match=r"target must look like 'sm_90'.* not '90'"):
        attn.explain(QUERY, KEY, KEY, target=90)


BAD_BACKWARD_ARGUMENTS = {
    r"grad must have shape \[2, 3, 4, 8\], not \[2, 5, 2, 8\]": {"grad": KEY},
    "output must be a tensor, not NoneType": {"output": None},
    r"lse must have shape \[2, 4, 3\], not \[2, 3, 4\]": {"lse": LSE.mT},
    "grad_lse is on meta": {"grad_lse": LSE.to("meta")},
    "seed must hold one int64, not torch.int32": {"p": 0.5, "seed": torch.zeros(1, dtype=torch.int32)},
    "seed must be a tensor, not int": {"p": 0.5, "seed": 7},
}


@pytest.mark.parametrize("message", BAD_BACKWARD_ARGUMENTS)
def test_bad_backward_argument(message):
    good = {"grad": QUERY, "output": QUERY, "lse": LSE, "query": QUERY, **keys(KEY)}
    with pytest.raises(ValueError, match=message):
        attn.attention_backward(**good | BAD_BACKWARD_ARGUMENTS[message])


@pytest.mark.parametrize(
    ("function", "leading"),
    [
        (attn.memory_efficient_attention_forward_requires_grad, ()),
        (attn.memory_efficient_attention_partial, ()),
        (attn.memory_efficient_attention_backward, (QUERY, QUERY, LSE)),
    ],
)
def test_siblings_refuse_dropout_that_they_could_not_replay(function, leading):
    with pytest.raises(NotImplementedError, match=r"0\.25"):
        function(*leading, QUERY, KEY, KEY, p=0.25)


def test_partial_attention_refuses_sinks():
    with pytest.raises(ValueError, match="merge_attentions"):
        attn.memory_efficient_attention_partial(QUERY, KEY, KEY, sinks=torch.zeros(4))


def test_slopes_that_require_grad_are_refused_when_it_would_be_lost():
    slopes = torch.ones(4, requires_grad=True)
    with pytest.raises(ValueError, match=r"slopes.*grad"):
        attn.memory_efficient_attention(QUERY, KEY, KEY, attn.bias.ALiBi(slopes))
