"""The ring's schedule and arithmetic. Most tests play every rank in this process, which also works on one GPU."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from attn.bias import BlockDiagonalCausalMask, LowerTriangularFromBottomRightLocalAttentionMask, LowerTriangularMask
from attn.distributed import _ring, _softmax, context_parallel_attention, shard_sequence
from attn.ops.preparing import Prepared
from benchmarks.ring import SimulatedRing, settled, shard
from tests.distributed.cases import BASE
from tests.harness import DEVICE, Case, arguments, assert_accurate, make_inputs


def check_simulated(case, ranks, layout="zigzag", inputs=None, device="cpu", **options):
    inputs = inputs or make_inputs(case, device)
    leaves, keywords = arguments(case, inputs)
    ring = SimulatedRing(ranks, layout=layout, **keywords, **options)
    outputs = settled(ring.turns)

    def gathered(parts, sharding, dim=1):
        positions = torch.cat([shard(torch.arange(sharding.length), sharding, rank, 0) for rank in range(ranks)])
        return torch.cat(parts, dim).index_select(dim, positions.argsort().to(device))

    shared = [name for name in leaves if name in ("bias", "sinks")]

    def backward(rank):
        wanted = [*ring.operands[rank], *(leaves[name] for name in shared)]
        return torch.autograd.grad(outputs[rank][0], wanted, shard(inputs.dout, ring.queries, rank), retain_graph=True)

    dq, dk, dv, *shares = zip(*settled([lambda rank=rank: backward(rank) for rank in range(ranks)]), strict=True)
    outs, lses = zip(*outputs, strict=True)
    results = {"out": gathered(outs, ring.queries), "lse": gathered(lses, ring.queries, 2)}
    results |= {
        "dquery": gathered(dq, ring.queries),
        "dkey": gathered(dk, ring.keys),
        "dvalue": gathered(dv, ring.keys),
    }
    results |= {f"d{name}": sum(parts) for name, parts in zip(shared, shares, strict=True)}
    assert_accurate(results, case, inputs, label=f"{ranks} ranks, {layout}")


@st.composite
def masks(draw):
    count, side = draw(st.integers(1, 4)), st.none() | st.integers(0, 20)
    lengths = st.tuples(*[st.integers(0, 24)] * count).filter(any)
    layout = draw(
        st.fixed_dictionaries({"queries": st.integers(1, 60), "keys": st.none() | st.integers(1, 60)})
        | st.fixed_dictionaries({"queries": lengths, "keys": st.none() | lengths})
        | st.fixed_dictionaries({"queries": lengths, "keys": lengths, "cache": st.sampled_from(["gappy", "padded"])})
        | st.fixed_dictionaries({"batch": st.just(count), "keys": lengths})
    )
    band = {"left": draw(side), "right": draw(side), "top_left": draw(st.booleans())}
    if band["left"] is None and band["right"] is None:
        band = {}
    offset = draw(st.sampled_from([0, 0, -7, 5])) if band else 0
    return BASE.but(heads=2, alibi=draw(st.booleans()), sinks=draw(st.booleans()), offset=offset, **layout, **band)


@pytest.mark.slow
@given(masks(), st.integers(1, 7), st.sampled_from(["zigzag", "contiguous"]))
def test_any_mask_on_any_number_of_ranks(case, ranks, layout):
    check_simulated(case, ranks, layout)


def test_a_row_filled_with_the_lowest_float_weighs_every_key_alike():
    case = BASE.but(bias="qk")
    inputs = make_inputs(case, "cpu")
    inputs.bias[..., 3, :] = inputs.bias[..., 20, :30] = torch.finfo(torch.float32).min
    check_simulated(case, 3, inputs=inputs)


def test_with_the_rings_own_kernels(monkeypatch):
    kernels = pytest.importorskip("attn.distributed._kernels")
    for module in (_ring, _softmax):
        monkeypatch.setattr(module, "runs_triton", lambda device: True)  # without a GPU, in the interpreter
    for name in ("blend_twice", "add_into"):
        monkeypatch.setattr(kernels, name, mock.Mock(wraps=getattr(kernels, name)))
    case = BASE.but(right=0, batch=2, heads=2, value_dim=88, sinks=True, dtype=torch.bfloat16)
    check_simulated(case, 3, device=DEVICE, op="reference")
    assert kernels.blend_twice.called and kernels.add_into.called


def test_a_nan_stays_in_its_row():
    query, key, value = torch.randn(3, 1, 24, 2, 8)
    query[0, 23, 0, 0] = torch.nan
    outs = [out for out, _ in settled(SimulatedRing(3, query, key, value, LowerTriangularMask()).turns)]
    assert torch.cat(outs, 1).isnan().any(-1).nonzero().tolist() == [[0, 7, 0]]


def schedules(ranks, length, mask):
    tensors = torch.empty(3, 1, length, 1, 8)
    return [turn.func.__self__.schedule for turn in SimulatedRing(ranks, *tensors, mask).turns]


def test_zigzag_gives_every_rank_one_unmasked_call_of_the_same_size_at_each_causal_step():
    for schedule in schedules(8, 1024, LowerTriangularMask()):
        assert [step.distance for step in schedule.remote] == list(range(1, 8))
        for step in schedule.remote:
            (block,) = step.blocks
            assert len(block.rows) * len(block.keys) == 128 * 64 and not block.band.banded
            assert len(step.borrowed) == len(block.keys)


def test_steps_and_rows_that_the_mask_hides_are_left_out():
    for schedule in schedules(8, 1024, LowerTriangularFromBottomRightLocalAttentionMask(10)):
        assert [step.distance for step in schedule.remote] == [1, 7]
        assert all(len(rows) in (0, 9) for step in schedule.remote for rows in (step.borrowed, step.lent))
    assert not any(schedule.remote for schedule in schedules(8, 1024, BlockDiagonalCausalMask.from_seqlens([64] * 16)))


def _timeline(group):
    """P: transfers posted, C: a kernel launched, W: the transfers waited for."""
    events, post = [], dist.batch_isend_irecv

    def noting(letter, function):
        def noted(*args):
            events.append(letter)
            return function(*args)

        return noted

    def watched_post(operations):
        return [mock.Mock(wait=noting("W", work.wait)) for work in noting("P", post)(operations)]

    shards = [shard_sequence(x, group=group) for x in torch.randn(3, 1, 32, 2, 8, requires_grad=True)]
    with (
        mock.patch.object(dist, "batch_isend_irecv", watched_post),
        mock.patch.object(Prepared, "run", noting("C", Prepared.run)),
    ):
        out = context_parallel_attention(*shards, LowerTriangularMask(), group=group)
        events.append("|")
        out.sum().backward()
    return "".join(letter for letter, before in zip(events, ["", *events], strict=False) if letter != before)


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_transfer_is_posted_before_a_kernel_and_waited_for_after_it(ranks, size):
    backward = "PCW" * (size + 1) if size > 2 else "PCW" + "C" + "PCW"  # with two ranks, nothing moves in between
    assert ranks.run(size, _timeline) == ["PCW" * (size - 1) + "C|" + backward] * size


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case(queries=2053, right=0, head_dim=128),
        Case(queries=(700, 3, 0, 1100, 250), right=0, heads=4, kv_heads=2, softcap=20.0, alibi=True, sinks=True),
    ],
    ids=["causal", "everything"],
)
def test_with_the_gpu_kernels(case):
    check_simulated(case, 4, device=DEVICE, spare_sms=8)
