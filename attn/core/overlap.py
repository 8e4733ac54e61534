"""Whether strided tensors share memory. Views that interleave in one buffer, as those of `qkv.unbind` do, are apart."""

import functools
import math
from collections.abc import Iterable, Sequence

from torch import Tensor

Axis = tuple[int, int]  # a stride, and the highest index along it

# The question is NP-hard. Slices and permutations take a few tries, and strides that take more count as an overlap.
MOST_TRIES = 10_000


def overlaps(a: Tensor, b: Tensor) -> bool:
    """Whether a byte belongs to both. They must be real tensors, not a compiler's stand-ins."""
    distance = b.data_ptr() - a.data_ptr()
    if distance < 0:
        a, b, distance = b, a, -distance
    if distance >= a.untyped_storage().nbytes():
        return False
    layouts = a.shape, a.stride(), a.itemsize, b.shape, b.stride(), b.itemsize
    return distance < _span(*layouts[:3]) and _meet(distance, *layouts) and a.device == b.device and not a.is_meta


def overlapping_pairs(tensors: Sequence[Tensor], written: int) -> list[tuple[int, int]]:
    """The indices i <= j, in order, of those that overlap, where i is among the first `written`.

    Only tensors whose ranges of addresses meet are compared, so the usual cost is linear.
    """
    pairs, ranges = [], []
    for index, tensor in enumerate(tensors):
        start = tensor.data_ptr()
        if tensor.is_contiguous():
            ranges.append((start, start + tensor.nbytes, index))
            continue
        shape, strides = tensor.shape, tensor.stride()
        ranges.append((start, start + _span(shape, strides, tensor.itemsize), index))
        if index < written and _repeats(shape, strides):
            pairs.append((index, index))
    ranges.sort()
    for place, (_, end, index) in enumerate(ranges, 1):
        for start, _, other in ranges[place:]:
            if start >= end:
                break
            if (index < written or other < written) and overlaps(tensors[index], tensors[other]):
                pairs.append((min(index, other), max(index, other)))
    return sorted(pairs)


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements have one address, as in an expanded tensor or the windows of `unfold`."""
    return not tensor.is_contiguous() and _repeats(tensor.shape, tensor.stride())


@functools.lru_cache(1024)
def _span(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    return 0 if 0 in shape else _reach(_axes(shape, strides, itemsize)) + itemsize


@functools.lru_cache(1024)
def _meet(
    distance: int,
    a_shape: Sequence[int],
    a_strides: Sequence[int],
    a_itemsize: int,
    b_shape: Sequence[int],
    b_strides: Sequence[int],
    b_itemsize: int,
) -> bool:
    """Counting `a` up from its first byte and `b` down from its last, the two walks must add up to the gap."""
    if 0 in b_shape:
        return False
    a = [*_axes(a_shape, a_strides, a_itemsize), (1, a_itemsize - 1)]
    b = [*_axes(b_shape, b_strides, b_itemsize), (1, b_itemsize - 1)]
    return _is_sum(distance + _reach(b), a + b)


@functools.lru_cache(1024)
def _repeats(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Some steps along one axis must be undone by steps, forwards or back, along those with smaller strides."""
    axes = sorted(_axes(shape, strides, 1))
    for index, (stride, last) in enumerate(axes):
        smaller = axes[:index]
        if _is_sum(_reach(smaller) - stride, [(stride, last - 1), *((each, 2 * most) for each, most in smaller)]):
            return True
    return False


def _axes(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> list[Axis]:
    return [(stride * itemsize, size - 1) for size, stride in zip(shape, strides, strict=True) if size > 1]


def _reach(axes: Iterable[Axis]) -> int:
    return sum(stride * last for stride, last in axes)


def _is_sum(total: int, axes: Iterable[Axis]) -> bool:
    """Whether some index along each axis makes the offsets add up to `total`."""
    joined: list[Axis] = []
    for stride, last in sorted(axis for axis in axes if 0 not in axis):
        inner, inner_last = joined[-1] if joined else (0, 0)
        if inner and stride % inner == 0 and stride <= inner * (inner_last + 1):  # together they leave no gap
            joined[-1] = inner, inner_last + last * stride // inner
        else:
            joined.append((stride, last))

    # The larger strides reach only multiples of their common divisor, and the smaller ones must make up the rest.
    for cut in range(len(joined)):
        if total % math.gcd(*(stride for stride, _ in joined[cut:])) > _reach(joined[:cut]):
            return False

    rests, tries = {total}, 0
    while joined:
        stride, last = joined.pop()
        reach = _reach(joined)
        indices = {rest: range(max(0, -((reach - rest) // stride)), min(last, rest // stride) + 1) for rest in rests}
        if (tries := tries + sum(map(len, indices.values()))) > MOST_TRIES:
            return True
        rests = {rest - index * stride for rest, some in indices.items() for index in some}
    return 0 in rests
