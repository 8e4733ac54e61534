"""Ranks that disagree, refuse, stall or die."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from attn import QuantizedKV, memory_efficient_attention, merge_attentions
from attn.bias import ALiBi, BlockDiagonalCausalMask, BlockSparseMask, LowerTriangularMask, SequenceMask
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


def tables(**lists):
    return {"attn_bias": SequenceMask(**{name: torch.tensor(values).int() for name, values in lists.items()})}


def dense(row, dtype=torch.float32):
    bias = torch.ones(4, 12, 12, dtype=dtype)
    bias[2, row, 7] = 0
    return {"attn_bias": bias}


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
    "sink-values": ({"sinks": torch.zeros(4)}, {"sinks": torch.eye(4)[3]}, "but [0.0, 0.0, 0.0, 1.0] on rank 1"),
    "slopes": ({"attn_bias": ALiBi(torch.ones(4))}, {"attn_bias": ALiBi(torch.zeros(4))}, "slopes is [1.0, 1.0"),
    "padding": ({"attn_bias": torch.arange(12) < 9}, {"attn_bias": torch.arange(12) < 8}, "the bool mask is [True"),
    "bias-values": (dense(3), dense(4), "the float bias is torch.float32 with checksum"),
    "mask-values": (dense(3, torch.bool), dense(4, torch.bool), "the bool mask is torch.bool with checksum"),
    "key-lengths": (tables(key_lengths=[7]), tables(key_lengths=[8]), "key spans is [(0, 7)] on ranks 0, 2"),
    "a-shards-queries": (tables(cu_seqlens_q=[0, 1, 4]), {}, "covers 4 rows of query, as one shard has"),
    "a-shards-keys": (tables(cu_seqlens_q=[0, 12], cu_seqlens_k=[0, 4]), {}, "covers 4 rows of key, as one shard"),
    "descending": (tables(cu_seqlens_q=[0, 9, 12, 0]), {}, "entries 2 and 3 are 12 and 0"),
    "no-zero": (tables(cu_seqlens_q=[3, 12]), {}, "must start with 0, not 3"),
    "too-many-keys": (tables(key_lengths=[13]), {}, "the keys from 0 to 13, but key has 12 rows"),
    "one-bad-tensor": ({}, {"query": None}, "query must be a tensor, not NoneType"),
    "one-bad-mask": (documents(12), documents(4), "attn_bias covers 4 rows of query, but query has 12"),
    "a-shards-mask": (documents(1, 3), {}, "must describe the whole sequence, of 12 queries and 12 keys"),
    "dropout": ({"p": 0.1}, {}, "no dropout, but p is 0.1"),
    "unknown-strategy": ({"strategy": "tree"}, {}, "strategy must be 'ring' or 'ulysses', not 'tree'"),
    "spare-sms": ({}, {"spare_sms": -1}, "spare_sms must be an int of at least 0, not -1"),
    "few-heads": (qkv((1, 4, 2, 8)) | {"strategy": "ulysses"}, {}, "a head for each of 3 ranks, not 2"),
    "quantized": ({"key": QuantizedKV.quantize(torch.ones(1, 4, 4, 8), "int8")}, {}, "not take quantized keys"),
    "unfit-op": ({}, {"op": "cuda_tiled"}, "op='cuda_tiled' cannot run"),
    "by-blocks": ({"attn_bias": BlockSparseMask(torch.ones(1, 1).bool(), 16)}, {}, "does not take a FunctionMask"),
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


def _alike(group):
    """Neither strides nor padding are a disagreement."""
    shard_positions(12, group=group)  # another test may have cut this length in another layout
    bias = torch.arange(12.0).expand(4, 12, 12)
    context_parallel_attention(**qkv(), attn_bias=bias.contiguous() if dist.get_rank(group) else bias, group=group)
    out = context_parallel_attention(**qkv(), **tables(cu_seqlens_q=[0, 2, 2, 7]), group=group)
    assert gather_sequence(out, group=group)[0, :, 0, 0].tolist() == pytest.approx([1] * 7 + [0] * 5)


def test_ranks_that_agree_are_not_refused(ranks):
    ranks.run(3, _alike)


def _layouts(group):
    whole, causal = torch.arange(22 * 8.0).sin().view(1, 22, 1, 8), LowerTriangularMask()
    expected = memory_efficient_attention(whole, whole, whole, causal)

    def attend(shard, **layout):
        return context_parallel_attention(shard, shard, shard, causal, group=group, **layout)

    def refused(words):
        return pytest.raises(ValueError, match=words)

    zigzag = shard_sequence(whole, group=group)
    with refused("sequences of 22 were last cut with layout='zigzag'"):
        attend(zigzag * 1, layout="contiguous")
    contiguous = shard_sequence(whole, group=group, layout="contiguous")
    shard_positions(22, group=group)
    with refused("query was cut with layout='contiguous', but this call's is 'zigzag' by default"):
        attend(contiguous)
    with refused("were last cut with layout='contiguous'"):
        attend(contiguous * 1)
    with refused("was cut with layout='contiguous'"):
        attend(contiguous if dist.get_rank(group) else zigzag)
    out = attend(contiguous * 1, layout="contiguous")
    with refused("were last cut with layout='contiguous'"):
        gather_sequence(out, group=group)
    torch.testing.assert_close(gather_sequence(out, group=group, layout="contiguous"), expected)
    torch.testing.assert_close(gather_sequence(attend(shard_sequence(whole, group=group) * 1), group=group), expected)
    out = attend(whole.tensor_split(2, 1)[dist.get_rank(group)], layout="contiguous")
    torch.testing.assert_close(gather_sequence(out, group=group, layout="contiguous"), expected)


def test_shards_are_read_in_the_layout_that_they_were_cut_with(ranks):
    ranks.run(2, _layouts)


def _huge_fill(group, strategy):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 14, 2, 8)
    bias = torch.zeros(14, 14).index_fill(0, torch.tensor([1, 6]), torch.finfo(torch.float32).min)
    own, parts = shard_sequence(query, group=group), []
    for cut in (slice(4), slice(4, 14)):
        shards = (shard_sequence(tensor[:, cut], group=group) for tensor in (key, value))
        options = {"group": group, "strategy": strategy, "return_lse": True}
        parts.append(context_parallel_attention(own, *shards, bias[:, cut], **options))
    out = gather_sequence(merge_attentions(*zip(*parts, strict=True))[0], group=group)
    torch.testing.assert_close(out, memory_efficient_attention(query, key, value, bias))


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_results_under_a_huge_fill_can_be_merged(ranks, strategy):
    ranks.run(2, _huge_fill, strategy)


def _two_biases(group, strategy):
    torch.manual_seed(0)
    inputs = torch.randn(3, 1, 14, 2, 2, 8)
    rows, keys = torch.randn(1, 4, 14, 1, requires_grad=True), torch.randn(14, requires_grad=True)
    mask = LowerTriangularMask() + rows + keys
    shards = [shard_sequence(tensor, group=group) for tensor in inputs]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape[-2:]) or x, lambda x: x):
        out, lse = context_parallel_attention(*shards, mask, group=group, strategy=strategy, return_lse=True)
    assert (14, 14) not in saved
    gradients = torch.autograd.grad(out.square().sum() + lse.sum(), (rows, keys))
    for each in gradients:
        dist.all_reduce(each, group=group)
    whole, lse = memory_efficient_attention(*inputs, mask, return_lse=True)
    torch.testing.assert_close(gather_sequence(out.detach(), group=group), whole)
    torch.testing.assert_close(gradients, torch.autograd.grad(whole.square().sum() + lse.sum(), (rows, keys)))


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_two_linear_biases_make_no_square(ranks, strategy):
    ranks.run(2, _two_biases, strategy)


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
    tensors = qkv(requires_grad=True)
    loss = context_parallel_attention(**tensors, group=group).sum()
    with pytest.raises(NotImplementedError, match=r"no second derivative.*ulysses"):
        torch.autograd.grad(loss, tensors["query"], create_graph=True)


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
