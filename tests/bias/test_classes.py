"""The methods of xformers' classes and of their seqinfo."""

import dataclasses
import math

import numpy
import pytest
import torch

from attn import bias
from attn.bias._lower import lower
from tests.bias.masks import CPU, ints, keys_seen, rows_of

Packed = bias.BlockDiagonalMask
Padded = bias.BlockDiagonalPaddedKeysMask
Gappy = bias.BlockDiagonalGappyKeysMask
Paged = bias.PagedBlockDiagonalPaddedKeysMask
PagedGappy = bias.PagedBlockDiagonalGappyKeysMask


def test_materialize_fills_the_shape_and_dtype():
    dense = Packed.from_seqlens([1, 2]).materialize((2, 4, 3, 3), dtype=torch.bfloat16)
    assert (dense.shape, dense.dtype, dense.is_contiguous()) == ((2, 4, 3, 3), torch.bfloat16, True)
    assert rows_of(dense[1, 3]) == ["100", "011", "011"]


def test_tensor_biases_add_up_and_keep_their_gradient():
    first, second = torch.randn(2, 2, requires_grad=True), torch.randn(2, 2)
    dense = bias.LowerTriangularMask().add_bias(first).add_bias(second).materialize((2, 2))
    assert torch.equal(dense.tril(), (first + second).tril())
    dense.tril().sum().backward()
    assert first.grad.tolist() == [[1, 0], [1, 1]]


def test_split_undoes_from_tensor_list():
    tensors = [torch.randn(2, 3, 4, 5), torch.randn(1, 0, 4, 5), torch.randn(3, 1, 4, 5)]
    mask, packed = bias.BlockDiagonalCausalMask.from_tensor_list(tensors)
    assert packed.shape == (1, 9, 4, 5)
    torch.testing.assert_close(mask.make_local_attention(2).split(packed), tensors)


def test_split_follows_assigned_batch_sizes():
    mask, x = Packed.from_seqlens([2, 2, 3]), torch.zeros(1, 7, 8)
    assert [piece.shape[:2] for piece in mask.split(x)] == [(1, 2), (1, 2), (1, 3)]
    mask._batch_sizes = [2, 1]
    assert [piece.shape[:2] for piece in mask.split(x)] == [(2, 2), (1, 3)]
    mask._batch_sizes = [1, 2]
    with pytest.raises(ValueError, match="different lengths"):
        mask.split(x)


def test_queries_and_keys_split_apart():
    queries, keys = [torch.randn(2, 1, 4), torch.randn(1, 2, 4)], [torch.randn(2, 3, 4), torch.randn(1, 5, 4)]
    mask, query, key, value = Packed.from_tensor_lists_qkv(queries, keys, keys)
    torch.testing.assert_close(
        [mask.split_queries(query), mask.split_kv(key), mask.split_kv(value)], [queries, keys, keys]
    )
    assert Packed.from_tensor_lists_qkv(queries, keys)[3] is None
    with pytest.raises(AssertionError, match="split_queries or split_kv"):
        mask.split(query)


def test_intervals_and_split_of_spaced_keys():
    padded = Padded.from_seqlens([1, 1], 4, [2, 3]).k_seqinfo
    assert list(padded.intervals()) == [(0, 2), (4, 7)]
    assert [piece.tolist() for piece in padded.split(torch.arange(8)[None])] == [[[0, 1]], [[4, 5, 6]]]
    assert list(Gappy.from_seqlens([1, 1], [5, 1, 9], [2, 3]).k_seqinfo.intervals()) == [(5, 7), (1, 4)]
    assert list(PagedGappy.from_seqlens([1], [1], [2], ints([0, 1]), 2).k_seqinfo.intervals()) == [(1, 3)]


def test_updates_in_place_reach_an_earlier_lowering():
    mask = Padded.from_seqlens([2, 1], 4, [3, 3])
    spec = lower(mask, 1, 3, 8, CPU)
    mask.q_seqinfo.from_seqlens_inplace([1, 1])
    mask.k_seqinfo.from_seqlens_padded_inplace([1, 2])
    expected = ["10000000", "00001100", "00000000"]
    assert rows_of(keys_seen(spec, 1, 3, 8)[0].float().log()) == rows_of(mask.materialize((3, 8))) == expected
    keys = mask.k_seqinfo
    assert (keys.seqlen_py, keys.min_seqlen, keys.max_seqlen, mask.q_seqinfo.seqstart_py) == ([1, 2], 1, 3, [0, 1, 2])
    with pytest.raises(ValueError, match="covers 2 rows of query"):
        lower(mask, 1, 1, 8, CPU)


@pytest.mark.parametrize("seqlens", [[1], [1, 1, 1], [1, 4], [1, -1], ints(1, 1)])
def test_a_bad_update_changes_nothing(seqlens):
    mask = Padded.from_seqlens([2, 3], 4, [3, 3])
    for update in (mask.q_seqinfo.from_seqlens_inplace, mask.k_seqinfo.from_seqlens_padded_inplace):
        with pytest.raises(ValueError, match="seqlens"):
            update(seqlens)
    assert mask.q_seqinfo.seqstart.tolist() == mask.q_seqinfo.seqstart_py == [0, 2, 5]
    assert mask.k_seqinfo.seqlen.tolist() == mask.k_seqinfo.seqlen_py == [3, 3]


@pytest.mark.parametrize("inference", [False, True])
def test_the_tensors_outrank_stale_lists(inference):
    with torch.inference_mode(inference):
        mask = Packed.from_seqlens([2, 2], device=CPU)
        assert not mask.q_seqinfo.seqstart.is_inference()
        lower(mask, 1, 4, 4, CPU)
        mask.q_seqinfo.seqstart.copy_(ints(0, 1, 3))
        assert lower(mask, 1, 3, 3, CPU).k_starts[1:].tolist() == [1, 3]
        mask.q_seqinfo.seqstart = ints(0, 2, 5, 6)
        assert lower(mask, 1, 6, 6, CPU).k_starts[1:].tolist() == [2, 5, 6]


def test_masks_and_seqinfo_are_dataclasses():
    mask = Packed.from_seqlens([2, 1]).make_local_attention(2)
    keys = dataclasses.replace(mask.k_seqinfo, seqstart=ints(0, 3, 5), seqstart_py=[0, 3, 5])
    assert rows_of(dataclasses.replace(mask, k_seqinfo=keys, _window_size=1).materialize((3, 5))) == [
        "10000",
        "01000",
        "00010",
    ]


def test_lengths_may_be_numpy_or_any_iterable():
    mask = Packed.from_seqlens(numpy.array([1, 2]), (n for n in (3, 4)))
    assert (mask.q_seqinfo.seqstart_py, mask.k_seqinfo.seqstart_py) == ([0, 1, 3], [0, 3, 7])
    assert type(mask.q_seqinfo.max_seqlen) is int


def test_no_sequences():
    mask = Packed.from_seqlens([], device=CPU)
    assert (lower(mask, 1, 0, 0, CPU).q_starts.tolist(), mask.split(torch.zeros(1, 0))) == ([0], [])


def test_local_classes_build_from_lengths_given_their_window():
    mask = bias.BlockDiagonalCausalLocalAttentionMask.from_seqlens([3], window_size=2)
    assert rows_of(mask.materialize((3, 3))) == ["100", "110", "011"]
    with pytest.raises(TypeError, match="takes window_left and window_right, got none"):
        bias.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens([1], 2, [1])


def test_unused_table_entries_do_not_matter():
    for unused in (-1, 0, 1):
        mask = Paged.from_seqlens([1], [3], ints([1, 0, unused]), 2)
        assert mask.materialize((1, 6)).tolist() == [[0, -math.inf, 0, 0]]


def test_a_page_listed_twice_counts_twice():
    dense = Paged.from_seqlens([1], [3], ints([0, 0]), 2).materialize((1, 4))
    torch.testing.assert_close(dense.exp(), torch.tensor([[2.0, 1.0]]))


def test_make_paged_follows_the_tensors():
    padded, gappy = Padded.from_seqlens([1], 2, [1]), Gappy.from_seqlens([1], [0, 2], [1])
    from_padded = padded.make_paged(ints([1]), 2, Paged)
    for mask in (padded, gappy):
        mask.k_seqinfo.seqlen.fill_(2)
    for paged in (from_padded, gappy.make_paged(ints([1]), 2, 2, PagedGappy)):
        assert rows_of(paged.materialize((1, 2))) == ["0011"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Packed.from_seqlens([1, -2]), "q_seqlen must be at least 0, got -2"),
        (lambda: Packed.from_seqlens([1], [1.5]), "kv_seqlen must be an int, got 1.5"),
        (lambda: Packed.from_seqlens(ints(1, 2)), "q_seqlen must be a list of ints, got a tensor"),
        (lambda: Packed.from_seqlens(3), "q_seqlen must be a list of ints, got 3"),
        (lambda: Packed.from_seqlens([2**28] * 8), "total length must be at most"),
        (lambda: Packed.from_seqlens([1], window_size=2), "takes no window"),
        (lambda: Packed([1], [1]), "q_seqinfo must be a _SeqLenInfo, got list"),
        (lambda: Packed.from_tensor_list([]), "tensors must be one or more"),
        (lambda: Packed.from_tensor_lists_qkv([torch.zeros(1, 2)], [torch.zeros(2, 2)]), "same batch sizes"),
        (lambda: Packed.from_seqlens([2]).split(torch.zeros(1, 3)), r"must be \[1, 2, ...\], got \[1, 3\]"),
        (lambda: Packed.from_seqlens([2]).materialize((2,)), "shape must end in"),
        (lambda: Packed.from_seqlens([2]).materialize((2, 2), torch.bool), "float dtype"),
        (lambda: Padded.from_seqlens([1], 2, [1]).make_local_attention(-1, 0), "window_left must be at least 0"),
        (lambda: Padded.from_seqlens([1], 2, [1]).k_seqinfo.from_seqlens_inplace([1]), "laid end to end"),
        (lambda: Padded.from_seqlens([1], 4, [3]).make_paged(ints([0]), 2, Paged), "reaches position 3"),
        (lambda: Padded.from_seqlens([1], 2, [1]).make_paged(ints([0]), 2, PagedGappy), "paged_type must be"),
        (lambda: Gappy.from_seqlens([1], [3, 4], [2]), "at most 4, got 5"),
        (lambda: Gappy.from_seqlens([1, 1], [0, 1, 4], [1, 1]).make_paged(ints([0], [1]), 2, 2, PagedGappy), "got -1"),
        (lambda: Paged.from_seqlens([1, 1], [1, 1], ints([0]), 2), "for 2 sequences, got"),
        (lambda: Paged.from_seqlens([1], [1], torch.tensor([[0]]), 2), "block_tables must be an int32 tensor"),
        (lambda: Paged.from_seqlens([1], [1], ints([0, 1], [2, 3]).T, 2), "contiguous rows"),
        (lambda: Paged.from_seqlens([1], [1], ints([0]), 0), "page_size must be at least 1, got 0"),
        (lambda: bias.LowerTriangularMask().add_bias(torch.ones(1, dtype=torch.bool)), "got torch.bool"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
