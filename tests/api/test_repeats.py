"""A plan that is reused must never outlive a change in the call."""

import gc
import sys
import weakref

import pytest
import torch

import attn
from attn import dispatch, ops
from attn import memory_efficient_attention as attention
from attn.api import attention as public
from attn.api import repeats
from attn.backends import reference
from attn.backends.base import Refusal
from attn.core.memo import Memo
from tests.api.plain import assert_close, deterministic, normal, plain_attention, qkv, with_gradients


def test_a_repeated_call_is_not_checked_again_and_reads_its_own_tensors(monkeypatch):
    def arguments(lengths):
        fused = normal(2, 1, 6, 3, 2, 8)[1]  # views with a storage offset
        mask = attn.bias.BlockDiagonalMask.from_seqlens(lengths, device="cpu")
        return *fused.unbind(2), mask, normal(6, 6), normal(2)

    def call(query, key, value, mask, bias, sinks):
        return attention(query, key, value, mask + bias, sinks=sinks, return_lse=True)

    call(*arguments([2, 4]))
    monkeypatch.delattr(public, "make_call")
    *tensors, mask, bias, sinks = second = arguments([4, 2])
    assert_close(call(*second), plain_attention(*tensors, mask.materialize((6, 6)) + bias, sinks))


@pytest.mark.parametrize(
    ("mask", "budget"), [(None, 13), (attn.bias.LowerTriangularMask(), 18)], ids=["none", "causal"]
)
def test_a_repeated_small_call_costs_few_python_calls(monkeypatch, mask, budget):
    """Host time, counted rather than timed. The backend offers a replay, as those for GPUs do."""
    monkeypatch.setattr(reference, "forward", lambda problem, outputs: lambda: True)
    monkeypatch.setattr("attn.ops.plan._replays", Memo())
    query, key, out, calls = normal(1, 1, 4, 64), normal(1, 128, 4, 64), normal(1, 1, 4, 64), []

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("attn."):
            calls.append(frame.f_code.co_name)

    attention(query, key, key, mask, out=out)
    profiler = sys.getprofile()
    sys.setprofile(note)
    try:
        attention(query, key, key, mask, out=out)
    finally:
        sys.setprofile(profiler)
    assert not {"make_call", "backend_to_run", "launch"} & set(calls)
    assert 0 < len(calls) <= budget, calls


def test_each_change_to_a_call_is_seen():
    query, key, value = qkv(2, 4, 4, 8, dtype=torch.float32)
    variants = [
        {},
        {"query": query.transpose(1, 2)},
        {"key": key[:, :, :1].expand_as(key), "value": value[:, :, :1].expand_as(value)},
        {"value": value[..., :4]},
        {"scale": 0.5},
        {"softcap": 0.5},
        {"sinks": torch.ones(4)},
        {"output_dtype": torch.float16},
        {"return_lse": True},
        {"attn_bias": attn.bias.LowerTriangularMask()},
        {"attn_bias": attn.bias.ALiBi(torch.ones(4))},
        {"attn_bias": torch.eye(4)},
        {"attn_bias": torch.eye(4).bool()},
        {"op": ["reference", None]},
    ]
    for variant in variants * 2:
        arguments = {"query": query, "key": key, "value": value} | variant
        planned, unplanned = arguments["query"].detach().requires_grad_(), torch.nn.Parameter(arguments["query"])
        expected = with_gradients(lambda query, given=arguments: attention(**given | {"query": query}), unplanned)
        trained = with_gradients(lambda query, given=arguments: attention(**given | {"query": query}), planned)
        torch.testing.assert_close(attention(**arguments), expected[0])
        torch.testing.assert_close(trained, expected)


def test_a_planned_call_may_later_need_a_gradient_or_a_cast():
    query, key, value = qkv(dtype=torch.float32)
    bias = torch.zeros(16, 16, requires_grad=True)
    for _ in range(2):
        with torch.no_grad():
            assert attention(query, key, value, bias).dtype == torch.float32
            with torch.autocast("cpu"):
                assert attention(query, key, value, bias).dtype == torch.bfloat16
        assert attention(query, key, value, bias).requires_grad


@pytest.mark.parametrize("trained", range(3), ids=["query", "key", "value"])
def test_a_repeated_training_call_is_not_checked_again_and_saves_its_own_tensors(monkeypatch, trained):
    def check(lengths):
        tensors, mask = qkv(1, 6, 2, 8), attn.bias.BlockDiagonalMask.from_seqlens(lengths, device="cpu")
        leaf = tensors[trained].requires_grad_()
        expected = with_gradients(lambda _: plain_attention(*tensors, mask.materialize((6, 6))), leaf)
        assert_close(with_gradients(lambda _: attention(*tensors, mask, return_lse=True), leaf), expected)

    check([2, 4])
    monkeypatch.delattr(public, "make_call")
    check([4, 2])


def test_a_training_plan_does_not_hide_an_unfit_backward_op(monkeypatch):
    monkeypatch.setattr(reference, "backward_refusals", lambda facts: [Refusal("no")] * facts.deterministic)
    monkeypatch.setattr(dispatch, "choose", dispatch.choose.__wrapped__)
    monkeypatch.setattr(repeats, "_plans", Memo())
    inputs = qkv(grad=True)
    attention(*inputs, op="reference")
    with deterministic():
        for _ in range(2):
            with pytest.raises(ValueError, match="cannot run this backward pass"):
                attention(*inputs, op="reference")


def test_a_planned_call_still_checks_what_its_signature_leaves_out():
    query, key, value = qkv()
    attention(query, key, value, out=torch.empty_like(query))
    with pytest.raises(ValueError, match="share memory"):
        attention(query, key, value, out=query)


@pytest.mark.parametrize("grad", [False, True])
def test_plans_are_bounded_and_keep_no_tensor_alive(monkeypatch, grad):
    monkeypatch.setattr(repeats._plans, "capacity", 3)
    for length in range(1, 9):
        tensors = [*qkv(1, length, 1, 3, grad=grad), normal(length), torch.tensor([length], dtype=torch.int32)]
        attention(*tensors[:4])
        attention(*tensors[:3], attn.bias.SequenceMask(key_lengths=tensors[4]))
    references = [weakref.ref(tensor) for tensor in tensors]
    del tensors
    gc.collect()
    assert 0 < len(repeats._plans) <= 3
    assert not any(reference() is not None for reference in references)


@pytest.fixture
def replays(monkeypatch):
    """Gains an entry at each replay. The backend offers one, as those for GPUs do."""
    forward, replays = reference.forward, []

    def with_replay(problem, outputs):
        forward(problem, outputs)
        return lambda: replays.append(forward(problem, outputs)) or True

    monkeypatch.setattr(reference, "forward", with_replay)
    monkeypatch.setattr("attn.ops.plan._replays", Memo())
    monkeypatch.setattr(repeats, "_plans", Memo())
    return replays


@pytest.mark.usefixtures("replays")
def test_another_band_on_the_same_addresses_is_not_replayed():
    inputs, out = qkv(1, 6, 2, 8), normal(1, 6, 2, 8)
    for sides in ((1, 0), (3, 0), (3, 2)):
        mask = attn.bias.LocalAttentionFromBottomRightMask(*sides)
        assert_close(attention(*inputs, mask, out=out), plain_attention(*inputs, mask.materialize((6, 6)))[0])


@pytest.mark.usefixtures("replays")
def test_a_table_with_other_strides_at_the_same_address_is_not_replayed():
    query, out, (key, value) = normal(2, 1, 2, 8), normal(2, 1, 2, 8), normal(2, 8, 2, 2, 8)
    pages, lengths = torch.arange(8, dtype=torch.int32), torch.tensor([4, 4], dtype=torch.int32)
    for table in (pages[:4].view(2, 2), pages.view(2, 4)[:, :2]):
        mask = attn.bias.SequenceMask(key_lengths=lengths, block_tables=table, page_size=2)
        expected = plain_attention(query, key[table].flatten(1, 2), value[table].flatten(1, 2))[0]
        assert_close(attention(query, key, value, mask, out=out), expected)


@pytest.mark.usefixtures("replays")
def test_a_replay_does_not_write_an_earlier_calls_lse():
    inputs, out = qkv(1, 6, 2, 8), normal(1, 6, 2, 8)
    _, first = attention(*inputs, out=out, return_lse=True)
    kept = first.clone()
    inputs[0].normal_()
    assert_close(attention(*inputs, out=out, return_lse=True), plain_attention(*inputs))
    assert torch.equal(first, kept)


def test_a_replay_serves_only_its_own_addresses(replays):
    def call(query, key, value, lengths, out):
        replays.clear()
        attention(query, key, value, attn.bias.SequenceMask(key_lengths=lengths), out=out.zero_(), op="reference")
        assert_close(out, plain_attention(query, key[:, : lengths[0]], value[:, : lengths[0]])[0])
        return len(replays)

    first, second = ([*normal(4, 1, 6, 2, 8) * n] for n in (1, 2))
    first.insert(3, torch.tensor([5], dtype=torch.int32))
    second.insert(3, torch.tensor([3], dtype=torch.int32))
    assert [call(*first), call(*first)] == [0, 1]
    for changed in range(5):
        assert call(*first[:changed], second[changed], *first[changed + 1 :]) == 0
    with ops.sparing_sms(3):
        assert call(*first) == 0
    with dispatch.recording() as launches:
        assert call(*first) == 0
    assert launches == [("forward", "reference")]

    ops.plan._replays.update(dict.fromkeys(ops.plan._replays, lambda: False))
    assert call(*first) == 0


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
