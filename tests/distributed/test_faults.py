"""Ranks that disagree, refuse, stall or die."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from attn import QuantizedKV
from attn.bias import BlockDiagonalCausalMask, LowerTriangularMask, SequenceMask
from attn.distributed import context_parallel_attention, gather_sequence, shard_positions, shard_sequence
from tests.distributed.cases import BASE, check_on_ranks
from tests.distributed.ranks import Ranks

pytestmark = pytest.mark.xdist_group("ranks")


def qkv(shape=(1, 4, 4, 8), **options):
    return dict.fromkeys(("query", "key", "value"), torch.ones(shape, **options))


def documents(*lengths):
    return {"attn_bias": BlockDiagonalCausalMask.from_seqlens(lengths, device="cpu")}


def window(left):
    return {"attn_bias": SequenceMask(causal=True, window_left=left)}


# What all ranks pass, what rank 1 passes instead, and what every rank must be told.
DISAGREEMENTS = {
    "heads": ({}, qkv((1, 4, 2, 8)), "query is [1, rows, 4, 8] on ranks 0, 2 but [1, rows, 2, 8] on rank 1"),
    "dtype": ({}, qkv(dtype=torch.float64), "dtype is torch.float32 on ranks 0, 2 but torch.float64 on rank 1"),
    "gradients": ({}, qkv(requires_grad=True), "what requires grad is [] on ranks 0, 2"),
    "rows": ({}, qkv((1, 9, 4, 8)), "query has 4 rows on rank 0, where shard_sequence puts 6 of 17"),
    "length": ({"length": 13}, {}, "query has 4 rows on rank 0, where shard_sequence puts 5 of 13"),
    "strategy": ({}, {"strategy": "ulysses"}, "strategy is ring on ranks 0, 2 but ulysses on rank 1"),
    "layout": ({}, {"layout": "contiguous"}, "layout is zigzag"),
    "scale": ({}, {"scale": 0.5}, "scale is None on ranks 0, 2 but 0.5"),
    "softcap": ({"softcap": 30}, {"softcap": 50}, "softcap is 30.0 on ranks 0, 2 but 50.0"),
    "sinks": ({}, {"sinks": torch.zeros(4)}, "sinks is None on ranks 0, 2 but [4]"),
    "mask": ({}, {"attn_bias": LowerTriangularMask()}, "NoneType on ranks 0, 2 but LowerTriangularMask"),
    "window": (window(3), window(4), "window (left, right) is (3, 0) on ranks 0, 2 but (4, 0)"),
    "documents": (documents(5, 7), documents(6, 6), "[(0, 5), (5, 12)] on ranks 0, 2 but [(0, 6), (6, 12)]"),
    "one-bad-tensor": ({}, {"query": None}, "query must be a tensor, not NoneType"),
    "one-bad-mask": (documents(12), documents(4), "attn_bias covers 4 rows of query, but query has 12"),
    "a-shards-mask": (documents(1, 3), {}, "must describe the whole sequence, of 12 queries and 12 keys"),
    "dropout": ({"p": 0.1}, {}, "no dropout, but p is 0.1"),
    "unknown-strategy": ({"strategy": "tree"}, {}, "strategy must be 'ring' or 'ulysses', not 'tree'"),
    "spare-sms": ({}, {"spare_sms": -1}, "spare_sms must be an int of at least 0, not -1"),
    "few-heads": (qkv((1, 4, 2, 8)) | {"strategy": "ulysses"}, {}, "a head for each of 3 ranks, not 2"),
    "quantized": ({"key": QuantizedKV.quantize(torch.ones(1, 4, 4, 8), "int8")}, {}, "not take quantized keys"),
    "unfit-op": ({}, {"op": "cuda_tiled"}, "op='cuda_tiled' cannot run"),
    "paged": (
        {"attn_bias": SequenceMask(block_tables=torch.zeros(1, 1, dtype=torch.int32), page_size=12)},
        {},
        "a paged cache cannot be sharded",
    ),
}


def _call(group, name):
    common, odd, _ = DISAGREEMENTS[name]
    context_parallel_attention(**qkv() | common | (odd if dist.get_rank(group) == 1 else {}), group=group)


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_every_rank_is_told_what_is_wrong(ranks, name):
    for error in ranks.attempt(3, _call, name):
        assert isinstance(error, ValueError | NotImplementedError) and DISAGREEMENTS[name][2] in str(error)


def test_the_group_works_after_an_error(ranks):
    assert all(ranks.attempt(3, _call, "one-bad-mask"))
    ranks.run(3, check_on_ranks, BASE, "ring")


def _collectives(group, options):
    context_parallel_attention(**qkv(), group=group)
    with pytest.MonkeyPatch.context() as patch:
        calls, all_gather = [], dist.all_gather
        patch.setattr(dist, "all_gather", lambda *args, **kwargs: calls.append(all_gather(*args, **kwargs)))
        context_parallel_attention(**qkv(), **documents(3, 5), group=group, **options)
    return len(calls)


def test_the_check_can_be_turned_off(ranks):
    options = {}, {"check": False}, {"check": False, "length": 8}
    assert [ranks.run(2, _collectives, each) for each in options] == [[2, 2], [1, 1], [0, 0]]


def _misuse(group):
    with pytest.raises(ValueError, match=r"shard is \[1, rows, 2\] on rank 0 but \[1, rows, 3\] on rank 1"):
        gather_sequence(torch.ones(1, 4, 2 + dist.get_rank(group)), group=group)
    with pytest.raises(ValueError, match=r"dim must be .* not 1"):
        shard_sequence(torch.ones(4), group=group)
    with pytest.raises(ValueError, match=r"group must be .* not 'cp'"):
        shard_positions(4, group="cp")
    with pytest.raises(NotImplementedError, match=r"under torch\.func or vmap"):
        torch.vmap(lambda x: context_parallel_attention(x, x, x, group=group))(torch.ones(2, 1, 4, 4, 8))
    for strategy in ("ring", "ulysses"):
        tensors = qkv(requires_grad=True)
        loss = context_parallel_attention(**tensors, group=group, strategy=strategy).sum()
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(loss, tensors["query"], create_graph=True)[0].sum().backward()


def test_misuse(ranks):
    ranks.run(2, _misuse)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        context_parallel_attention(**qkv())


def _one_rank_stalls(group):
    context_parallel_attention(**qkv(), group=group)  # so that no rank is late merely because it is cold
    dist.barrier(group)
    impatient = dist.new_group(timeout=timedelta(seconds=3))
    context_parallel_attention(**qkv(), group=impatient)
    if dist.get_rank() != 1:
        context_parallel_attention(**qkv(), group=impatient, check=False, length=12)


def _one_rank_dies(group):
    out = context_parallel_attention(**qkv(requires_grad=True), group=group)
    if dist.get_rank() == 1:
        os._exit(1)
    out.sum().backward()


def test_a_rank_that_stalls_or_dies_gives_the_others_an_error(tmp_path):
    ranks = Ranks(3, tmp_path)
    try:
        first, stalled, last = ranks.attempt(3, _one_rank_stalls)
        assert isinstance(first, RuntimeError) and stalled is None and isinstance(last, RuntimeError)
        first, dead, last = ranks.attempt(3, _one_rank_dies)
        assert (
            isinstance(first, RuntimeError) and isinstance(dead, ChildProcessError) and isinstance(last, RuntimeError)
        )
    finally:
        ranks.close()
