"""What is prepared for one call serves every call with its key, and never outlives a change."""

import contextlib
import dataclasses
import gc
import random
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import attn
from attn import dispatch, ops
from attn import memory_efficient_attention as attention
from attn.backends.base import Refusal
from attn.backends.reference import REFERENCE
from attn.core import prepared
from attn.core.prepared import CACHE
from attn.ops import passes, preparing
from tests.api.plain import DEVICES, assert_close, deterministic, normal, plain_attention, qkv, with_gradients


@pytest.fixture(autouse=True)
def empty_cache():
    with mock.patch.dict(CACHE, clear=True):
        yield


@contextlib.contextmanager
def preparing_nothing():
    failing = mock.Mock(side_effect=AssertionError("it was checked or prepared again"))
    with (
        mock.patch.object(passes, "check_call", failing),
        mock.patch.multiple(preparing, prepare_forward=failing, prepare_backward=failing),
    ):
        yield


def table(*numbers, device="cpu"):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def test_a_call_with_new_lengths_and_tensors_is_not_checked_again_and_reads_its_own():
    def check(lengths):
        rows = sum(lengths)
        tensors = normal(2, 1, rows, 3, 2, 8)[1].unbind(2)  # views with a storage offset
        mask, bias, sinks = (
            attn.bias.BlockDiagonalMask.from_seqlens(lengths, device="cpu"),
            normal(rows, rows),
            normal(2),
        )
        results = attention(*tensors, mask + bias, sinks=sinks, return_lse=True)
        assert_close(results, plain_attention(*tensors, mask.materialize((rows, rows)) + bias, sinks))

    check([18, 21])
    with preparing_nothing():
        check([30, 17])


@pytest.mark.parametrize("trained", range(3), ids=["query", "key", "value"])
def test_nor_is_a_training_call_which_saves_its_own_tensors(trained):
    def check(lengths):
        rows = sum(lengths)
        tensors, mask = qkv(1, rows, 2, 8), attn.bias.BlockDiagonalMask.from_seqlens(lengths, device="cpu")
        leaf = tensors[trained].requires_grad_()
        expected = with_gradients(lambda _: plain_attention(*tensors, mask.materialize((rows, rows))), leaf)
        assert_close(with_gradients(lambda _: attention(*tensors, mask, return_lse=True), leaf), expected)

    check([18, 21])
    with preparing_nothing():
        check([30, 17])


@pytest.mark.parametrize(
    ("mask", "budget"), [(None, 24), (attn.bias.LowerTriangularMask(), 28)], ids=["none", "causal"]
)
def test_a_small_call_costs_few_python_calls(monkeypatch, mask, budget):
    """Host time up to the backend's own steps, counted rather than timed."""
    monkeypatch.setattr(dispatch, "PRIORITY", [dataclasses.replace(REFERENCE, prepare=lambda spec: None)])
    query, key, calls = normal(1, 1, 4, 64), normal(1, 128, 4, 64), []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("attn."):
            calls.append(frame.f_code.co_name)

    attention(query, key, key, mask)
    profiler = sys.getprofile()
    sys.setprofile(note)
    try:
        attention(query, key, key, mask)
    finally:
        sys.setprofile(profiler)
    assert 0 < len(calls) <= budget, calls


def test_a_prepared_call_may_later_need_a_gradient_or_a_cast():
    query, key, value = qkv(dtype=torch.float32)
    bias = torch.zeros(16, 16, requires_grad=True)
    for _ in range(2):
        with torch.no_grad():
            assert attention(query, key, value, bias).dtype == torch.float32
            with torch.autocast("cpu"):
                assert attention(query, key, value, bias).dtype == torch.bfloat16
        assert attention(query, key, value, bias).requires_grad


def test_a_prepared_forward_pass_does_not_hide_an_unfit_backward_op(monkeypatch):
    def refusals(spec):
        return [Refusal("no")] * (spec.direction == "backward" and spec.deterministic)

    monkeypatch.setattr(dispatch, "PRIORITY", [dataclasses.replace(REFERENCE, refusals=refusals)])
    inputs = qkv(grad=True)
    attention(*inputs, op="reference")
    with deterministic():
        for _ in range(2):
            with pytest.raises(ValueError, match="cannot run this backward pass"):
                attention(*inputs, op="reference")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_an_out_that_overlaps_is_refused_though_its_key_is_known(name, device):
    pool = normal(6, 1, 32, 2, 64, device=device).flatten()
    rows = pool.view(-1, 2, 64)[None]
    tensors = {"query": rows[:, :32], "key": rows[:, 64:96], "value": rows[:, 128:160]}
    first = 64 * list(tensors).index(name)
    attention(**tensors, out=rows[:, first + 32 : first + 64])
    before = pool.clone()
    with preparing_nothing():
        for shift in (0, 1, 31):
            with pytest.raises(ValueError, match=f"out must not share memory with {name}"):
                attention(**tensors, out=rows[:, first + shift : first + shift + 32])
    assert torch.equal(pool, before)


def test_an_out_that_overlaps_itself_is_refused_though_its_key_is_known():
    inputs, pool = qkv(1, 4, 2, 16), normal(256)
    attention(*inputs, out=pool.as_strided((1, 4, 2, 16), (128, 32, 16, 1)))
    with preparing_nothing(), pytest.raises(ValueError, match="share memory with itself"):
        attention(*inputs, out=pool.as_strided((1, 4, 2, 16), (128, 16, 16, 1)))


def test_a_cache_that_is_no_whole_number_of_pages_is_refused_beside_one_that_is():
    query, key = normal(1, 1, 2, 8), normal(1, 64, 2, 8)
    mask = attn.bias.SequenceMask(key_lengths=table(20), block_tables=table(0, 1)[None], page_size=16)
    attention(query, key, key, mask)
    with pytest.raises(ValueError, match="not a multiple of page_size"):
        attention(query, key[:, :60], key[:, :60], mask)


def test_another_band_on_the_same_tensors_is_seen():
    inputs, out = qkv(1, 12, 2, 8), normal(1, 12, 2, 8)
    for sides in ((4, 0), (7, 0), (7, 2), (5, 3)):
        mask = attn.bias.LocalAttentionFromBottomRightMask(*sides)
        assert_close(attention(*inputs, mask, out=out), plain_attention(*inputs, mask.materialize((12, 12)))[0])


def test_a_table_with_other_strides_at_the_same_address_is_seen():
    query, (key, value) = normal(2, 1, 2, 8), normal(2, 8, 2, 2, 8)
    pages, lengths = table(*range(8)), table(4, 4)
    for stride in (2, 6, 4):
        tables = pages.as_strided((2, 2), (stride, 1))
        mask = attn.bias.SequenceMask(key_lengths=lengths, block_tables=tables, page_size=2)
        expected = plain_attention(query, key[tables].flatten(1, 2), value[tables].flatten(1, 2))[0]
        assert_close(attention(query, key, value, mask), expected)


def test_a_later_call_does_not_write_an_earlier_ones_results():
    inputs = qkv(1, 6, 2, 8, grad=True)
    (out, lse), gradients = with_gradients(lambda *each: attention(*each, return_lse=True), *inputs)
    kept = [each.clone() for each in (out, lse, *gradients)]
    with_gradients(lambda *each: attention(*each, return_lse=True), *qkv(1, 6, 2, 8, grad=True))
    assert all(map(torch.equal, (out, lse, *gradients), kept))


@pytest.mark.parametrize("p", [0.0, 0.1])
@pytest.mark.parametrize("combined", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_a_users_bias_is_evaluated_once_a_call(p, combined, grad):
    """One that draws random numbers must draw the same ones when a checkpoint repeats the call."""
    evaluations = []

    class Counted(attn.bias.AttentionBias):
        def materialize(self, shape, dtype=torch.float32, device="cpu"):
            evaluations.append(shape)
            return torch.zeros(shape, dtype=dtype, device=device)

    query = normal(1, 6, 2, 8, grad=grad)
    bias = attn.bias.LowerTriangularMask() + Counted() if combined else Counted()
    for calls in (1, 2):
        attention(query, query, query, bias, p)
        assert len(evaluations) == calls


@pytest.mark.parametrize("device", DEVICES)
def test_quantized_operands_keep_the_mask_that_they_were_made_with(device):
    inputs, lengths = qkv(2, 300, 2, 128, device=device, dtype=torch.bfloat16), table(300, 140, device=device)
    mask = attn.bias.SequenceMask(key_lengths=lengths)
    expected = attention(*inputs, mask, precision="fp8")
    operands = attn.QuantizedOperands.quantize(*inputs, mask, precision="fp8")
    assert torch.equal(operands.attend(), expected)
    lengths.copy_(table(9, 300))
    assert torch.equal(operands.attend(), expected)
    assert torch.equal(operands.with_query(inputs[0]).attend(), expected)
    anew = attn.QuantizedOperands.quantize(*inputs, mask, precision="fp8").attend()
    assert torch.equal(anew, attention(*inputs, mask, precision="fp8"))
    assert not torch.equal(anew, expected)


def test_a_prepared_backward_pass_reads_what_the_tensors_now_hold_and_can_be_watched():
    inputs, dout = qkv(1, 4, 4, 8, grad=True), normal(1, 4, 4, 8)
    out, expected = attention(*inputs), plain_attention(*inputs)[0]
    for context in (contextlib.nullcontext(), preparing_nothing()):
        dout.normal_()
        with context:
            assert_close(*(torch.autograd.grad(each, inputs, dout, retain_graph=True) for each in (out, expected)))
    with FlopCounterMode(display=False) as counter:
        torch.autograd.grad(out, inputs, dout)
    assert counter.get_total_flops() > 0


@pytest.mark.parametrize("setting", [deterministic, lambda: ops.sparing_sms(3)], ids=["deterministic", "spare_sms"])
def test_each_setting_has_its_own_two_passes(setting):
    inputs = qkv(1, 4, 4, 8, grad=True)
    with_gradients(attention, *inputs)
    with setting():
        with_gradients(attention, *inputs)
    assert len(CACHE) == 4


def test_a_gradient_that_outlived_a_transform_still_serves():
    inputs, dout, escaped = qkv(1, 4, 4, 8, grad=True), normal(1, 4, 4, 8), []
    torch.func.grad(lambda tensor: escaped.append(tensor) or tensor.sum())(dout)
    expected = torch.autograd.grad(attention(*inputs), inputs, dout)
    assert_close(torch.autograd.grad(attention(*inputs), inputs, escaped[0]), expected)
    out, lse = attn.memory_efficient_attention_forward_requires_grad(*inputs)
    assert_close(attn.memory_efficient_attention_backward(escaped[0], out, lse, *inputs), expected)


def test_saved_tensors_may_come_back_in_another_layout():
    inputs = qkv(1, 4, 4, 8, grad=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.mT.contiguous().mT, lambda tensor: tensor)
    expected = with_gradients(lambda *tensors: plain_attention(*tensors)[0], *inputs)
    for context in (contextlib.nullcontext(), hooks):
        with context:
            assert_close(with_gradients(attention, *inputs), expected)


def test_the_cache_is_bounded_and_keeps_no_tensor_alive(monkeypatch):
    monkeypatch.setattr(prepared, "CAPACITY", 5)
    for length in range(1, 9):
        tensors = [*qkv(1, length, 1, 3, grad=True), normal(length), table(length)]
        attention(*tensors[:4])
        tensors += with_gradients(
            lambda *each, lengths=tensors[4]: attention(*each, attn.bias.SequenceMask(key_lengths=lengths)),
            *tensors[:3],
        )[1]
    references = [weakref.ref(tensor) for tensor in tensors]
    del tensors
    gc.collect()
    assert 0 < len(CACHE) <= 5
    assert not any(reference() is not None for reference in references)


@pytest.mark.parametrize("head_major", [False, True])
def test_ever_new_lengths_and_addresses_leave_the_cache_small(monkeypatch, head_major):
    monkeypatch.setattr(dispatch, "PRIORITY", [dataclasses.replace(REFERENCE, prepare=lambda spec: None)])
    pool, chance = torch.empty(1 << 18), random.Random(0)

    def anywhere(length):
        flat = pool[(first := 4 * chance.randrange(1000)) : first + 32 * length]
        return flat.view(1, 2, length, 16).transpose(1, 2) if head_major else flat.view(1, length, 2, 16)

    for length in range(17, 4097):
        mask = attn.bias.LowerTriangularFromBottomRightLocalAttentionMask(chance.randint(65, 128))
        attention(anywhere(1), anywhere(length), anywhere(length), mask, scale=1 / length)
    assert len(CACHE) <= 2 * 8  # each power of two, with V apart from K or, by chance, at its address


@pytest.mark.gpu
@pytest.mark.parametrize(("kv_heads", "head_dim"), [(4, 64), (1, 64), (4, 256)])
@pytest.mark.parametrize("kind", ["none", "causal", "packed"])
def test_steps_of_one_key_give_their_own_gradients_on_any_stream(kind, kv_heads, head_dim):
    def step(rows):
        mask = {
            "none": None,
            "causal": attn.bias.LowerTriangularMask(),
            "packed": attn.bias.BlockDiagonalMask.from_seqlens([70, rows - 70], device="cuda"),
        }[kind]
        dense = None if mask is None else mask.materialize((rows, rows), device="cuda")
        inputs = [normal(1, rows, heads, head_dim, device="cuda", grad=True) for heads in (4, kv_heads, kv_heads)]
        dout = normal(1, rows, 4, head_dim, device="cuda")
        gradients = torch.autograd.grad(attention(*inputs, mask), inputs, dout)
        expected = plain_attention(*(tensor.float() for tensor in inputs), dense)[0]
        assert_close(gradients, torch.autograd.grad(expected, inputs, dout.float()))

    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for rows in (256, 256, 201, 240):
                step(rows)
