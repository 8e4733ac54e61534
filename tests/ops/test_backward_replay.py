"""A backward pass is replayed only if nothing that decides its launches has changed."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import attn
from attn import dispatch, ops
from attn import memory_efficient_attention as attention
from attn.api.arguments import make_call
from attn.backends import reference
from attn.core.mask import MaskSpec
from attn.core.memo import Memo
from attn.core.problem import Outputs
from attn.ops import passes
from tests.api.plain import assert_close, deterministic, normal, plain_attention, qkv, with_gradients

SHAPE = 1, 4, 4, 8


class Pool:
    """Stands for a caching allocator: each step gets the addresses of the last."""

    def __init__(self):
        self.buffers, self.taken = [torch.empty(8192, dtype=torch.uint8) for _ in range(8)], 0

    def empty_like(self, tensor, **_):
        self.taken += 1
        return self.buffers[self.taken - 1].view(tensor.dtype)[: tensor.numel()].view(tensor.shape).detach()


@pytest.fixture
def pool():
    return Pool()


@pytest.fixture
def replayed(monkeypatch, pool):
    """Tells whether a function's backward pass was a replay. The backend offers one, as Hopper's does."""
    backward, run_backward, replays = reference.backward, passes.run_backward, []

    def with_replay(*records):
        backward(*records)
        return lambda: replays.append(backward(*records)) or True

    def run_in_pool(*arguments):
        pool.taken = 0
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty_like", pool.empty_like)
            return run_backward(*arguments)

    def replayed(function, *arguments, **options):
        replays.clear()
        function(*arguments, **options)
        return bool(replays)

    monkeypatch.setattr(reference, "backward", with_replay)
    monkeypatch.setattr(passes, "run_backward", run_in_pool)
    monkeypatch.setattr(passes, "_backward_replays", Memo())
    return replayed


@pytest.fixture
def run():
    """The backward pass of one call, with changes to any of its parts."""
    query, key, value, out, dout = normal(5, *SHAPE)
    call = make_call(query, key, value, None, 0, None, None, None, None, None, True)
    parts = {"out": out, "lse": normal(1, 4, 4), "residual": None, "dout": dout, "dlse": None}

    def run(**changes):
        out, lse, residual, dout, dlse = (changes.pop(name, part) for name, part in parts.items())
        with torch.no_grad():
            return ops.backward(call._replace(**changes), Outputs(out, lse, residual), dout, dlse)

    return run


def test_autograd_replays_and_reads_what_the_tensors_now_hold(replayed):
    inputs, dout = qkv(*SHAPE, grad=True), normal(*SHAPE)
    out, expected = attention(*inputs), plain_attention(*inputs)[0]

    def check():
        dout.normal_()
        assert_close(*(torch.autograd.grad(result, inputs, dout, retain_graph=True) for result in (out, expected)))

    assert [replayed(check), replayed(check)] == [False, True]
    with FlopCounterMode(display=False) as counter:
        torch.autograd.grad(out, inputs, dout)
    assert counter.get_total_flops() > 0


def test_each_change_to_a_pass_is_seen(replayed, run):
    tensor, rows, table = normal(*SHAPE), normal(1, 4, 4), torch.tensor([3], dtype=torch.int32)
    bias, seed = normal(4, 4), torch.zeros(1, dtype=torch.int64)
    views = tensor, tensor.transpose(1, 2)
    changes = [
        {},
        *({name: view} for name in ("query", "key", "value", "out", "dout") for view in views),
        *({"key": tensor[:, :length], "value": tensor[:, :length]} for length in (2, 3)),
        *({name: rows} for name in ("lse", "residual", "dlse")),
        *({"mask": MaskSpec(**{name: 1})} for name in ("left", "right", "offset", "max_q")),
        *({"mask": MaskSpec(**{name: table})} for name in ("k_ends", "k_lengths", "offsets")),
        *({"mask": MaskSpec(bias=view)} for view in (bias, bias.view(torch.float32).as_strided((4, 4), (4, 1)))),
        {"mask": MaskSpec(bias=bias), "needs_bias_gradient": True},
        *({"p": p, "seed": each} for p in (0.1, 0.2) for each in (seed, seed + 1)),
        {"scale": 0.5},
        {"softcap": 0.5},
        {"backward_op": "reference"},
    ]
    assert not any(replayed(run, **change) for change in changes)
    assert all(replayed(run, **change) for change in changes)


@pytest.mark.parametrize("setting", [deterministic, lambda: ops.sparing_sms(3), dispatch.recording])
def test_each_setting_is_seen(replayed, run, setting):
    run()
    with setting():
        assert not replayed(run)
    assert replayed(run)


@pytest.mark.parametrize("moved", range(4), ids=["dq", "dk", "dv", "delta"])
def test_a_replay_serves_only_its_own_results(replayed, run, pool, moved):
    run()
    pool.buffers[moved] = pool.buffers[-1]
    assert not replayed(run)


def test_a_replay_returns_the_bias_gradient_and_serves_only_its_own(replayed, run, pool):
    change, results = {"mask": MaskSpec(bias=normal(4, 4)), "needs_bias_gradient": True}, []
    expected = run(**change).dbias.clone()
    assert replayed(lambda: results.append(run(**change)))
    assert_close(results[0].dbias, expected)
    pool.buffers[3] = pool.buffers[-1]
    assert not replayed(run, **change)


@pytest.mark.parametrize("change", [{"sinks": torch.ones(4)}, {"mask": MaskSpec(slopes=torch.ones(4).half())}])
def test_what_a_backend_gets_as_a_copy_rules_a_replay_out(replayed, run, change):
    assert not any(replayed(run, **change) for _ in range(2))


def test_a_replay_may_decline(replayed, run, pool):
    expected = [gradient.clone() for gradient in run()[:3]]
    passes._backward_replays.update(dict.fromkeys(passes._backward_replays, lambda: False))
    for buffer in pool.buffers:
        buffer.zero_()
    assert_close(run()[:3], expected)


def test_a_tensor_that_outlived_a_transform_still_serves(replayed, run):
    escaped = []
    torch.func.grad(lambda tensor: escaped.append(tensor) or tensor.sum())(normal(*SHAPE))
    run()
    assert not any(replayed(run, dout=escaped[0]) for _ in range(2))


def test_saved_tensors_may_come_back_in_another_layout(replayed):
    inputs = qkv(*SHAPE, grad=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.mT.contiguous().mT, lambda tensor: tensor)
    expected = with_gradients(lambda *tensors: plain_attention(*tensors)[0], *inputs)
    for context in (contextlib.nullcontext(), hooks):
        with context:
            assert_close(with_gradients(attention, *inputs), expected)


def test_replays_are_bounded_and_keep_no_tensor_alive(monkeypatch):
    monkeypatch.setattr(reference, "backward", lambda *records: lambda: True)
    monkeypatch.setattr(passes, "_backward_replays", Memo(3))
    for length in range(1, 9):
        tensors = qkv(1, length, 1, 3, grad=True)
        tensors += with_gradients(attention, *tensors)[1]
    references = [weakref.ref(tensor) for tensor in tensors]
    del tensors
    gc.collect()
    assert 0 < len(passes._backward_replays) <= 3
    assert not any(reference() is not None for reference in references)


@pytest.mark.gpu
@pytest.mark.parametrize(("kv_heads", "head_dim"), [(4, 64), (1, 64), (4, 256)])
@pytest.mark.parametrize("kind", ["none", "causal", "packed"])
def test_steps_on_the_same_addresses_give_their_own_gradients(kind, kv_heads, head_dim):
    mask = {
        "none": None,
        "causal": attn.bias.LowerTriangularMask(),
        "packed": attn.bias.BlockDiagonalMask.from_seqlens([100, 156], device="cuda"),
    }[kind]
    dense = None if mask is None else mask.materialize((256, 256), device="cuda")
    inputs = [normal(1, 256, heads, head_dim, device="cuda", grad=True) for heads in (4, kv_heads, kv_heads)]
    dout = normal(1, 256, 4, head_dim, device="cuda")

    def step():
        for tensor in (*inputs, dout):
            tensor.detach().normal_()
        gradients = torch.autograd.grad(attention(*inputs, mask), inputs, dout)
        expected = plain_attention(*(tensor.float() for tensor in inputs), dense)[0]
        assert_close(gradients, torch.autograd.grad(expected, inputs, dout.float()))

    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(4):
                step()
