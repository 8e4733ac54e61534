"""What is derived from a mask follows its tensors, and keeps its rules."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

import attn
from attn import bias
from tests.harness import DEVICE

Packed, Padded = bias.BlockDiagonalMask, bias.BlockDiagonalPaddedKeysMask
Paged, PagedCausal = bias.PagedBlockDiagonalPaddedKeysMask, bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
CHANGES = {
    "copy_": lambda info, name, new: getattr(info, name).copy_(new),
    "assigned": setattr,
    "data": lambda info, name, new: setattr(getattr(info, name), "data", new),
    "set_": lambda info, name, new: getattr(info, name).set_(new),
}


def ints(*values, device=DEVICE):
    return torch.tensor(values, dtype=torch.int32, device=device)


def rows(count):
    return torch.arange(count, device=DEVICE)[None]


def listed(pieces):
    return [piece[0].tolist() for piece in pieces]


@pytest.mark.parametrize("how", CHANGES)
def test_split_follows_packed_lengths(how):
    mask = Packed.from_seqlens([2, 4], device=DEVICE)
    causal = mask.make_causal()
    CHANGES[how](mask.q_seqinfo, "seqstart", ints(0, 4, 5))
    for each in (mask, causal, copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))):
        assert list(each.q_seqinfo.intervals()) == [(0, 4), (4, 5)]
        for split in (each.split, each.split_queries, each.split_kv):
            assert listed(split(rows(6))) == [[0, 1, 2, 3], [4]]


@pytest.mark.parametrize("how", CHANGES)
def test_split_and_make_paged_follow_the_lengths_of_a_cache(how):
    padded = Padded.from_seqlens([1, 1], 4, [2, 3], device=DEVICE)
    gappy = bias.BlockDiagonalGappyKeysMask.from_seqlens([1, 1], [0, 4, 8], [2, 3], device=DEVICE)
    for mask in (padded, gappy):
        CHANGES[how](mask.k_seqinfo, "seqlen", ints(3, 1))
        assert listed(mask.k_seqinfo.split(rows(8))) == [[0, 1, 2], [4]]
    paged = gappy.make_paged(ints([0], [1]), 4, 4, bias.PagedBlockDiagonalGappyKeysMask)
    assert list(paged.k_seqinfo.intervals()) == [(0, 3), (0, 1)]
    CHANGES[how](paged.k_seqinfo, "seqlen", ints(2, 4))
    assert list(paged.k_seqinfo.intervals()) == [(0, 2), (0, 4)]


def test_writes_that_torch_does_not_count_are_seen_on_a_cpu():
    mask = Packed.from_seqlens([2, 4], device="cpu")
    mask.q_seqinfo.seqstart.numpy()[1] = 5
    assert listed(mask.split(rows(6))) == [[0, 1, 2, 3, 4], [5]]


@pytest.mark.parametrize("starts", [(1, 2, 6), (0, 7, 6), (0, 2, 7), (0, -1, 6)])
def test_split_refuses_a_table_that_cannot_describe_the_tensor(starts):
    mask = Packed.from_seqlens([2, 4], device=DEVICE)
    mask.q_seqinfo.seqstart.copy_(ints(*starts))
    with pytest.raises(ValueError, match=r"cannot describe|must be \[1, 7"):
        mask.split(rows(6))


def test_split_refuses_lengths_that_no_longer_fit():
    mask = Packed.from_seqlens([2, 4], [2, 4], device=DEVICE)
    mask.k_seqinfo.seqstart[1] = 3
    with pytest.raises(ValueError, match="use split_queries or split_kv"):
        mask.split(rows(6))
    mask, packed = Packed.from_tensor_list([torch.zeros(2, 3)])
    mask.q_seqinfo.seqstart[1] = 2
    with pytest.raises(ValueError, match="groups sequences of different lengths"):
        mask.split(packed)
    keys = Padded.from_seqlens([1, 1], 4, [4, 3], device=DEVICE).k_seqinfo
    keys.seqlen.add_(1)
    with pytest.raises(ValueError, match="cannot describe"):
        keys.split(rows(8))


def test_compiled_split_never_cuts_by_old_lengths():
    mask, x = Packed.from_seqlens([2, 4], device=DEVICE), rows(6).float()
    split = torch.compile(lambda mask, x: mask.split(x), backend="aot_eager", fullgraph=True)
    assert listed(split(mask, x)) == [[0, 1], [2, 3, 4, 5]]
    mask.q_seqinfo.from_seqlens_inplace([3, 3])
    assert listed(split(mask, x)) == [[0, 1, 2], [3, 4, 5]]
    mask.q_seqinfo.seqstart[1] = 4
    if x.is_cpu:
        with pytest.raises(RuntimeError, match="use from_seqlens_inplace"):
            split(mask, x)
    else:
        assert all(piece.isnan().all() for piece in split(mask, x))


UNPAGED = {
    "window": (bias.BlockDiagonalCausalLocalAttentionPaddedKeysMask, {"window_size": 4}),
    "two-sided": (bias.BlockDiagonalLocalAttentionPaddedKeysMask, {"window_left": 2, "window_right": 1}),
}


@pytest.mark.parametrize(("rule", "paged_type"), [("window", PagedCausal), *((rule, Paged) for rule in UNPAGED)])
def test_make_paged_keeps_the_rule(rule, paged_type):
    kind, window = UNPAGED[rule]
    mask = kind.from_seqlens([3, 2], 16, [12, 9], device=DEVICE, **window)
    query, cache = torch.randn(1, 5, 1, 16, device=DEVICE), torch.randn(1, 32, 1, 16, device=DEVICE)
    paged = mask.make_paged(ints([0], [1]), 16, paged_type)
    copies = dataclasses.replace(paged), pickle.loads(pickle.dumps(paged)), pytree.tree_map(torch.clone, paged)
    expected = attn.memory_efficient_attention(query, cache, cache, mask)
    for each in (paged, *copies):
        assert type(each) is paged_type
        torch.testing.assert_close(attn.memory_efficient_attention(query, cache, cache, each), expected)


def test_make_paged_adds_the_rule_of_its_type():
    def seen(mask):
        return mask.materialize((2, 4)).isfinite().int().tolist()

    two_sided = Padded.from_seqlens([2], 4, [4], device=DEVICE).make_local_attention(1, 1)
    assert seen(two_sided.make_paged(ints([0]), 4, PagedCausal)) == [[0, 1, 1, 0], [0, 0, 1, 1]]


def test_a_window_or_a_diagonal_is_not_dropped():
    mask = Packed.from_seqlens([2], [5])
    for drop, words in (
        (mask.make_local_attention(2).make_causal, "window"),
        (mask.make_local_attention_from_bottomright(2).make_causal_from_bottomright, "window"),
        (mask.make_causal_from_bottomright().make_causal, "use make_causal_from_bottomright"),
        (lambda: mask.make_causal_from_bottomright().make_local_attention(2), "diagonal"),
    ):
        with pytest.raises(ValueError, match=words):
            drop()
    square = Packed.from_seqlens([2]).make_causal_from_bottomright().make_local_attention(1)
    assert square.materialize((2, 2)).isfinite().tolist() == [[True, False], [False, True]]


def test_a_subclasss_materialize_is_not_dropped():
    def own(parent):
        return type("Own", (parent,), {"materialize": lambda self, shape, dtype, device: torch.zeros(shape)})

    padded = own(Padded).from_seqlens([1], 2, [1])
    for drop in (
        own(Packed).from_seqlens([1]).make_causal,
        lambda: own(bias.LowerTriangularMask)().add_bias(torch.zeros(1)),
        lambda: own(bias.LowerTriangularFromBottomRightMask)().make_local_attention(2),
        lambda: padded.make_local_attention(1, 1),
        lambda: padded.make_paged(ints([0]), 2, Paged),
    ):
        with pytest.raises(ValueError, match="would lose its materialize"):
            drop()
