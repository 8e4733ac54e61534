"""`SequenceMask` in each of the layouts that it serves."""

import pytest
import torch

from attn.bias import SequenceMask
from attn.bias._lower import lower
from tests.bias.masks import CPU, ints, keys_seen, rows_of

# The arguments, each batch element's rows, and whether keys may overlap.
LAYOUTS = {
    "nothing": ({}, ["111 111"], False),
    "window": ({"window_left": 0, "window_right": 1}, ["0110 0011 0001"], False),
    "packed": ({"cu_seqlens_q": ints(0, 1, 1, 3), "causal": True}, ["100 010 011"], False),
    "packed with a spare row": ({"cu_seqlens_q": ints(0, 2)}, ["110 110 000"], False),
    "packed keys": ({"cu_seqlens_q": ints(0, 1, 2), "cu_seqlens_k": ints(0, 3, 4)}, ["1110 0001"], False),
    "packed keys, partly used": (
        {"cu_seqlens_q": ints(0, 1, 2), "cu_seqlens_k": ints(0, 3, 4), "key_lengths": ints(2, 1)},
        ["1100 0001"],
        False,
    ),
    "shared prefix": (
        {"cu_seqlens_q": ints(0, 1, 2), "key_starts": ints(0, 0), "key_ends": ints(2, 3)},
        ["110 111"],
        True,
    ),
    "left padding": ({"key_starts": ints(0, 2), "causal": True}, ["100 110 111", "000 000 001"], False),
    "right padding": ({"key_lengths": ints(3, 1), "causal": True, "offset": 0}, ["100 110 111", "100 100 100"], False),
    "static cache": ({"causal": True, "offset": torch.tensor(1)}, ["1100 1110", "1100 1110"], False),
    "static cache, left padding": (
        {"causal": True, "key_starts": ints(0, 1), "offset": 2 - ints(0, 1)},
        ["1110", "0110"],
        False,
    ),
    "context parallel": ({"causal": True, "window_left": 1, "offset": -1}, ["000 100 110"], False),
    "paged": (
        {
            "cu_seqlens_q": ints(0, 2, 3),
            "key_lengths": ints(3, 1),
            "block_tables": ints([2, 0, 7], [1, -1, 7])[:, :2],
            "page_size": 2,
            "causal": True,
        },
        ["000011 100011 001000"],
        True,
    ),
    "paged, batched": (
        {"key_lengths": ints(1, 2), "block_tables": ints([1], [0]), "page_size": 2},
        ["0010", "1100"],
        True,
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name):
    arguments, pictures, overlap = LAYOUTS[name]
    expected = [picture.split() for picture in pictures]
    shape = len(expected), len(expected[0]), len(expected[0][0])
    mask = SequenceMask(**arguments)
    spec = lower(mask, *shape, CPU)
    assert [rows_of(seen.float().log()) for seen in keys_seen(spec, *shape)] == expected
    assert [rows_of(dense[1]) for dense in mask.materialize((shape[0], 2, *shape[1:]))] == expected
    assert spec.keys_overlap == overlap


def test_tables_are_neither_copied_nor_read():
    starts, lengths, pages, offset = (t.to("meta") for t in (ints(0, 1), ints(2), ints([0]), ints(0, 0)))
    mask = SequenceMask(cu_seqlens_q=starts, key_lengths=lengths, block_tables=pages, page_size=2, max_seqlen_k=2)
    spec = lower(mask, 1, 1, 2, starts.device)
    assert spec.q_starts is starts and spec.k_lengths is lengths and spec.block_tables is pages
    assert (spec.max_q, spec.max_k) == (0, 2)
    assert lower(SequenceMask(offset=offset), 2, 1, 2, offset.device).offsets is offset


def test_a_scalar_offset_is_read_at_each_call():
    position = torch.tensor(0)
    mask = SequenceMask(causal=True, offset=position)
    position += 2
    offsets = lower(mask, 3, 1, 4, CPU).offsets
    assert (offsets.tolist(), offsets.dtype, offsets.stride()) == ([2, 2, 2], torch.int32, (1,))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key_lengths": ints(1), "key_ends": ints(1)}, "not both"),
        ({"page_size": 2}, "go together"),
        ({"cu_seqlens_k": ints(0, 4)}, "needs cu_seqlens_q"),
        ({"cu_seqlens_q": ints(0, 3), "cu_seqlens_k": ints(0, 4), "key_starts": ints(0)}, "already places"),
        ({"cu_seqlens_q": ints(0, 3), "key_lengths": ints(4)}, "say where the keys start"),
        ({"cu_seqlens_q": ints(0, 3)}, "query has 3 rows and key has 4"),
        ({"cu_seqlens_q": ints()}, "got none"),
        ({"cu_seqlens_q": [0, 3]}, "cu_seqlens_q must be an int32 tensor, got list"),
        ({"cu_seqlens_q": ints(0, 3), "cu_seqlens_k": ints(0, 1, 4)}, "cu_seqlens_k must have 2 entries, got 3"),
        ({"key_starts": ints(0, 0)}, "key_starts must have 1 entries, got 2"),
        ({"key_ends": torch.tensor([1])}, "key_ends must be an int32 tensor, got torch.int64"),
        ({"key_lengths": ints(1).to("meta")}, "key_lengths on meta"),
        ({"block_tables": ints([0]), "page_size": 3}, "not a multiple of page_size 3"),
        ({"causal": True, "window_right": 2}, "window_right=2"),
        ({"causal": "yes"}, "causal must be a bool"),
        ({"window_left": -1}, "window_left must be at least 0, got -1"),
        ({"offset": 2**28 + 1}, "offset must be at most"),
        ({"offset": torch.tensor(1.0)}, "offset must be an int32 tensor, got torch.float32"),
        ({"max_seqlen_q": torch.tensor(3)}, "max_seqlen_q must be an int"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        lower(SequenceMask(**arguments), 1, 3, 4, CPU)
