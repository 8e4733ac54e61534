"""What the two passes share on the way to a launch: remembering it, sizing its grid, and its tile counters."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from attn.backends.cuda import timeline
from attn.backends.cuda.variants import Variant, function_of
from attn.core.problem import Problem
from attn.core.target import multiprocessors_of
from attn.jit import driver


def signature(problem: Problem, *others: Tensor | None) -> Hashable:
    """All that a launch is made from, without keeping any tensor alive.

    Signatures recur, since the caching allocator hands out the same addresses step after step.
    """
    query, key, value, mask, scale, softcap, sinks, dropout, spare_sms = problem[:9]
    p, seed = dropout or (0.0, None)
    parts: tuple[Any, ...] = (query, key, value, sinks, seed, *others, *mask)
    described = [(x.data_ptr(), x.shape, x.stride(), x.dtype) if type(x) not in _PLAIN else x for x in parts]
    return (scale, softcap, p, spare_sms, problem.spare_queries, *described)


_PLAIN = frozenset({type(None), int, bool})


def multiprocessors(problem: Problem) -> int:
    return max(1, multiprocessors_of(problem.query.device) - problem.spare_sms)


def replay(launches: list[driver.Launch], device: int, stream: int, counted: bool) -> bool:
    """`counted` launches use their stream's tile counters, which a graph must not."""
    if driver.current_device() != device or driver.current_stream(device) != stream or timeline.marks is not None:
        return False
    if counted and torch.cuda.is_current_stream_capturing():
        return False
    for launch in launches:
        launch(stream)
    return True


def tile_counters(problem: Problem, stream: int) -> tuple[int, Tensor | None]:
    """The address of two zeros, which the kernel leaves as it found them, and what keeps them alive until the launch.

    The address is 0 where tiles are alike, and a fixed rotation does as well.
    """
    mask = problem.mask
    if not (mask.banded or mask.packed or mask.ragged_keys):
        return 0, None
    if torch.cuda.is_current_stream_capturing():  # graphs may replay on any stream, and beside each other
        counters = problem.query.new_zeros(2, dtype=torch.int32)
        return counters.data_ptr(), counters
    return _counters_of_stream(problem.query.get_device(), stream), None


@functools.cache
def _counters_of_stream(device: int, stream: int) -> int:
    """Not from torch's allocator: `torch.compile` warms graphs up in a pool where nothing may outlive the call."""
    driver.enter_context(device)
    return driver.zeroed_words(2, stream)


def persistent_launch(variant: Variant, name: str, problem: Problem, tiles: int, params: bytes) -> driver.Launch:
    device, shared = problem.query.device.index, variant.shared_bytes
    sides = 1 + variant.paired
    blocks = sides * max(1, min(tiles, multiprocessors(problem) // sides))
    function = function_of(variant, device, name, shared)
    params = params.ljust(variant.params_bytes, b"\0")
    return driver.Launch(function, device, blocks, variant.threads, shared, params, paired=variant.paired)
