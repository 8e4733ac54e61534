import itertools
import random

import pytest
import torch

from attn.core.overlap import overlapping_pairs, overlaps, overlaps_itself

BUFFER = torch.zeros(4096, dtype=torch.uint8)


def any_view(draw):
    rank = draw.randint(0, 3)
    shape, strides = ([draw.choice(among) for _ in range(rank)] for among in ([0, 1, *[2, 3, 4] * 4], range(14)))
    dtype = draw.choice([torch.uint8, torch.float16, torch.float32])
    return BUFFER.view(dtype).as_strided(shape, strides, draw.randrange(12))


def bytes_of(tensor):
    return [
        tensor.data_ptr() + tensor.itemsize * sum(i * s for i, s in zip(index, tensor.stride(), strict=True)) + byte
        for index in itertools.product(*map(range, tensor.shape))
        for byte in range(tensor.itemsize)
    ]


def test_agrees_with_a_list_of_every_byte():
    draw = random.Random(0)
    for _ in range(3000):
        a, b = any_view(draw), any_view(draw)
        held = bytes_of(a)
        assert overlaps(a, b) == bool(set(held) & set(bytes_of(b)))
        assert overlaps_itself(a) == (len(set(held)) < len(held))


def test_a_sweep_finds_the_pairs_that_asking_each_finds():
    draw = random.Random(1)
    for _ in range(300):
        views = [any_view(draw) for _ in range(5)]
        pairs = [(i, j) for i in range(2) for j in range(i, 5)]
        found = [(i, j) for i, j in pairs if (overlaps_itself(views[i]) if i == j else overlaps(views[i], views[j]))]
        assert overlapping_pairs(views, 2) == found


@pytest.mark.parametrize("axis", range(4))
def test_the_parts_of_a_long_buffer_are_apart(axis):
    shape = [2, 50_000, 3, 4]
    shape.insert(axis + 1, 3)
    query, key, value = torch.empty(shape, dtype=torch.uint8).unbind(axis + 1)
    assert not (overlaps(query, key) or overlaps(value, query.transpose(1, 2)) or overlaps(key[:, ::2], value[:, ::3]))
    assert not overlaps_itself(key)
    assert overlaps(key[:, 1:, :2], key[:, :-1, 1:])


def test_memory_counts_and_not_the_storage_object():
    memory = bytearray(16)
    first, second = (torch.frombuffer(memory, dtype=torch.uint8, offset=offset, count=8) for offset in (0, 7))
    assert overlaps(first, second) and not overlaps(first, second[1:])
    assert not overlaps(torch.empty(4, device="meta"), torch.empty(4, device="meta"))
