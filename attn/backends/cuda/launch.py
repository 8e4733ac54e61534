"""What the CUDA kernels share on the way to a launch: loading them, sizing the grid, and the tile counters."""

import functools
from ctypes import c_void_p
from typing import Any

import torch
from torch import Tensor

from attn.backends.cuda.params import Fields
from attn.backends.cuda.variants import Variant, compiled_for
from attn.core import torch_private
from attn.core.bound import at_launch, smallest
from attn.core.problem import Problem
from attn.core.target import hardware_of, multiprocessors_of
from attn.jit import compiler, driver

_counters_of_streams: dict[int, tuple[int, None]] = {}


def multiprocessors(problem: Problem) -> int:
    return max(1, multiprocessors_of(problem.query.device) - problem.spare_sms)


def clusters(problem: Problem, variant: Variant) -> int:
    return max(1, multiprocessors(problem) // variant.cluster_size)


def stream_of(problem: Problem) -> int:
    return at_launch(torch_private.current_stream, problem.query.device.index)


def tile_counters(problem: Problem, always: bool = False) -> int:
    """The address of two zeros, which the kernel leaves as it found them.

    It is 0 where tiles are alike, and a fixed rotation does as well.
    """
    mask = problem.mask
    if not (always or mask.banded or mask.packed or mask.ragged_keys):
        return 0
    return at_launch(_counters, stream_of(problem), problem.query.device)[0]


def _counters(stream: int, device: torch.device) -> tuple[int, Tensor | None]:
    """With what keeps them alive until the launch."""
    if torch.cuda.is_current_stream_capturing():  # graphs may replay on any stream, and beside each other
        counters = torch.zeros(2, dtype=torch.int32, device=device)
        return counters.data_ptr(), counters
    queue = driver.stream_id(stream)
    if queue not in _counters_of_streams:
        # Not from torch's allocator: `torch.compile` warms graphs up in a pool where nothing may outlive the call.
        address = driver.allocate(8)
        driver.zero_words(address, 2, stream)
        _counters_of_streams[queue] = address, None
    return _counters_of_streams[queue]


def launch(
    variant: Variant, name: str, problem: Problem, blocks: int, threads: int, shared: int, params: bytes, **how: Any
) -> None:
    kernel = _kernel_of(variant, name, shared, problem.query.device.index)
    driver.launch(kernel, stream_of(problem), blocks, threads, shared, params, **how)


def launch_persistent(variant: Variant, name: str, problem: Problem, tiles: int, fields: Fields) -> None:
    cluster = variant.cluster_size
    blocks = cluster * smallest(tiles, clusters(problem, variant) * variant.resident_blocks)
    params = variant.struct("Params").pack(fields)
    launch(variant, name, problem, blocks, variant.threads, variant.shared_bytes, params, cluster=cluster)


@functools.cache
def _library_of(variant: Variant, capability: int) -> c_void_p:
    """For a GPU of that capability, which under ATTN_TARGET is not the variant's."""
    return driver.load_library(compiler.cubin_of(variant.source()._replace(arch=compiled_for(capability))))


@functools.cache
def _kernel_of(variant: Variant, name: str, shared_bytes: int, device: int) -> c_void_p:
    library = _library_of(variant, hardware_of(torch.device("cuda", device)).capability)
    return driver.find_kernel(library, name, shared_bytes, device)
