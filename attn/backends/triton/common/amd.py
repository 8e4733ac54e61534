"""What the Triton backends' AMD tables share. No AMD tile has been timed: each is chosen from compiler output."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import triton
from torch import Tensor

from attn.backends.triton.common.launch import Settings, Tiles, launch_target
from attn.core.bound_tensor import VECTOR_BYTES, BoundTensor, row_alignment
from attn.core.problem import Problem
from attn.core.target import Target

# By what limits a tile: the registers of a lane, and the shape and operands of the matrix instruction.
Family = Literal["gfx9", "gfx950", "gfx11", "gfx12", "gfx125"]


def family_of(target: Target) -> Family:
    """A GPU newer than any here gets gfx12's tiles, which ask for no launch option and little memory."""
    families: tuple[Family, ...] = ("gfx950", "gfx9", "gfx11", "gfx125")
    return next((family for family in families if target.arch.startswith(family)), "gfx12")


def mfma_options(rows: int = 16, waves: int = 0) -> tuple[tuple[str, int], ...]:
    """For CDNA: the rows of a matrix instruction, and how many waves must share a SIMD's 512 registers (0: any).

    Keep a tile's rows at `warps * rows` or more, or its warps repeat each other's products.
    """
    return ("matrix_instr_nonkdim", rows), ("waves_per_eu", waves)


def mfma(tiles: Tiles, rows: int = 16, waves: int = 0) -> Tiles:
    return tiles._replace(options=mfma_options(rows, waves))


def compiler_settings(problem: Problem) -> Settings:
    """For gfx942, Triton 3.6 transposes V within each lane, and fails to compile that for many tiles of 8-bit codes."""
    if problem.value_coefficients is not None and launch_target(problem.query.device).arch == "gfx942":
        return _no_transposes_in_lanes
    return contextlib.nullcontext


@contextlib.contextmanager
def _no_transposes_in_lanes() -> Iterator[None]:
    with triton.knobs.amd.scope():  # no launch option reaches this pass
        triton.knobs.amd.use_in_thread_transpose = False
        yield


def is_plain(problem: Problem) -> bool:
    """Whether a kernel needs registers for little but its tiles. Other calls would spill, and take smaller ones."""
    if problem.batch_invariant:
        return False  # its tiles decide its bits, so they must not change as the tensors grow
    mask = problem.mask
    scoring = mask.bias, mask.keep, mask.slopes, problem.softcap, problem.dropout, problem.score_mod
    loading = (
        mask.block_tables,
        problem.key_coefficients,
        problem.value_coefficients,
        mask.rule_blocks,
        mask.sparse_blocks,
    )
    return all(extra is None for extra in scoring + loading) and all(map(_has_cheap_addresses, problem[:3]))


def _has_cheap_addresses(tensor: Tensor) -> bool:
    """One 32-bit offset then serves 16 bytes. At worst, each element takes a 64-bit address."""
    huge = tensor.huge_storage if isinstance(tensor, BoundTensor) else tensor.untyped_storage().size() >= 1 << 31
    return row_alignment(tensor) == VECTOR_BYTES and tensor.shape[-1] * tensor.itemsize % VECTOR_BYTES == 0 and not huge
