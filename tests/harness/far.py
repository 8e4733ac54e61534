"""For tests of offsets that do not fit in 32 bits."""

import itertools
import mmap

import pytest
import torch

from tests.harness.case import GPU


def takes_gigabytes(test):
    """Skips `test` on a GPU with no room for it, and never runs it beside another of its kind."""
    small = GPU and torch.cuda.get_device_properties(0).total_memory < 24 << 30
    test = pytest.mark.skipif(small, reason="needs 24 GiB of GPU memory")(test)
    return pytest.mark.xdist_group("gigabytes")(test)


def far_apart(tensors, dimension):
    """Views of one buffer whose last entries along `dimension` lie past 2^31 elements, though every stride is less."""
    size = max(tensor.shape[dimension] for tensor in tensors)
    rest = [tensor.numel() // tensor.shape[dimension] for tensor in tensors]
    far = 2**30 if size == 3 else 5 * 2**29 // size // 128 * 128
    count, dtype = far * (size - 1) + sum(rest), tensors[0].dtype
    if tensors[0].is_cuda:
        memory = tensors[0].new_empty(count)
    else:  # the system provides only the pages that are touched
        memory = torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize), dtype=dtype)
    views = []
    for tensor, first, width in zip(tensors, itertools.accumulate(rest, initial=0), rest, strict=False):
        moved = tensor.movedim(dimension, 0)
        entries = memory.as_strided((len(moved), width), (far, 1), first)
        views.append(entries.view(moved.shape).copy_(moved).movedim(0, dimension))
    return views
