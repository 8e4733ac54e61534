"""TopKMask as an object. tests/backends/triton/topk has attention under it."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch

import attn
from attn.bias import BlockDiagonalMask, LowerTriangularMask, SequenceMask, TopKMask

# `torch.save(stored_masks(), STORED)` when the class was new. Never regenerate it: users have such files too.
STORED = Path(__file__).with_name("topk-0.2.pt")
INDICES = torch.tensor([[[0, 2, 2, -1], [3, 4, 9, -7], [1, 0, 1, 1]]])


def stored_masks():
    return [TopKMask(INDICES), LowerTriangularMask() + TopKMask(INDICES.int())]


def counts(mask, shape):
    return mask.materialize(shape, torch.float64).exp().round().int().tolist()


def test_a_repeat_counts_twice_and_an_entry_outside_the_keys_is_none():
    assert counts(TopKMask(INDICES), (3, 4)) == [[1, 0, 2, 0], [0, 0, 0, 1], [1, 3, 0, 0]]
    assert TopKMask(INDICES).materialize((3, 4), torch.float64)[0, 2] == math.log(2)


def test_entries_count_inside_the_sequence():
    packed = BlockDiagonalMask.from_seqlens([1, 2], [2, 4]) + TopKMask(INDICES)
    assert counts(packed, (3, 6)) == [[1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1], [0, 0, 1, 3, 0, 0]]
    pages = SequenceMask(block_tables=torch.tensor([[1, 0]], dtype=torch.int32), page_size=2)
    assert counts(TopKMask(INDICES) & pages, (3, 4)) == [[2, 0, 1, 0], [0, 1, 0, 0], [0, 0, 1, 3]]


def test_neighbouring_heads_share_a_list():
    mask = TopKMask(torch.tensor([[[[0], [1]]]]))
    assert counts(mask, (1, 4, 1, 2)) == [[[[1, 0]], [[1, 0]], [[0, 1]], [[0, 1]]]]
    assert counts(mask, (1, 2, 2, 1, 2)) == [[[[[1, 0]], [[1, 0]]], [[[0, 1]], [[0, 1]]]]]


def test_it_is_copied_moved_and_stored():
    expected = [[[1, 0, 2, 0], [0, 0, 0, 1], [1, 3, 0, 0]], [[1, 0, 0, 0], [0, 0, 0, 0], [1, 3, 0, 0]]]
    fresh = stored_masks()
    for masks in (torch.load(STORED, weights_only=True), copy.deepcopy(fresh), pickle.loads(pickle.dumps(fresh))):
        assert [counts(mask.to(torch.float16), (3, 4)) for mask in masks] == expected
    assert fresh[0].to("meta").indices.is_meta


def test_it_is_plotted():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    axes = attn.bias.plot(TopKMask(INDICES), (3, 4), ax=figure.subplots())
    assert axes.images[0].get_array().mask.tolist()[0] == [False, True, False, True]


@pytest.mark.parametrize("indices", [[[[0]]], INDICES.float(), INDICES[0], INDICES > 0])
def test_bad_indices_are_named(indices):
    with pytest.raises(ValueError, match="indices must be"):
        TopKMask(indices)


def test_indices_that_do_not_fit_the_call_are_named_after_some_that_do():
    inputs = torch.zeros(3, 1, 20, 4, 8)
    attn.memory_efficient_attention(*inputs, TopKMask(torch.zeros(1, 20, 2, 5, dtype=torch.int32)))
    for shape in ((1, 21, 2, 5), (2, 20, 2, 5), (1, 20, 3, 5), (1, 20, 0, 5)):
        mask = TopKMask(torch.zeros(shape, dtype=torch.int32))
        with pytest.raises(ValueError, match=r"TopKMask indices must be \[B, Mq, k\]"):
            attn.memory_efficient_attention(*inputs, mask)
        with pytest.raises(ValueError, match="do not fit"):
            mask.materialize((1, 4, 20, 20))
    with pytest.raises(ValueError, match="two TopKMasks"):
        attn.memory_efficient_attention(*inputs, mask + mask)


def test_it_compiles_whole_and_maps():
    def attend(query, indices):
        return attn.memory_efficient_attention(query, query, query, LowerTriangularMask() + TopKMask(indices))

    torch.manual_seed(0)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in ((19, "default"), (33, "fail_on_recompile")):
        query, indices = torch.randn(2, rows, 4, 8, requires_grad=True), torch.randint(rows, (2, rows, rows // 3))
        with torch.compiler.set_stance(stance):
            outs = compiled(query, indices), attend(query, indices)
        torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), query)) for out in outs))
    torch.testing.assert_close(torch.vmap(attend)(query[:, None], indices[:, None])[:, 0], outs[1])
