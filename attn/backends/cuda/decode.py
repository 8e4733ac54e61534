"""Launches the decoding kernel, for the calls that it serves. `split_k` gives the others to its Triton kernels."""

import math
import os
import struct
from functools import partial

import torch
from torch import Tensor

from attn.backends.base import Replay
from attn.backends.cuda import decode_tiles
from attn.backends.cuda import launch as launching
from attn.backends.cuda import params as records
from attn.backends.cuda.decode_tiles import MOST_ROWS, PAGE_RUN, WIDTHS, Coding, Decode, Outline
from attn.backends.cuda.variants import CHUNK, DTYPES, function_of
from attn.core.arithmetic import ceil_div
from attn.core.memo import Memo
from attn.core.problem import Coefficients, Outputs, Problem
from attn.core.quantized import features_in
from attn.jit import driver

IDLE_KEYS = 128  # what starting a unit is taken to cost
_MOST_STEPS = 1 << 30  # the kernel counts them in 32 bits
_MAILBOX_KEY = os.urandom(8)

_launches: Memo[list[driver.Launch]] = Memo()


def forward(problem: Problem, outputs: Outputs, most_queries: int) -> Replay | None:
    """None if it does not take the call. It leaves alone the rows of sequences with more than `most_queries`."""
    query, value_dim = problem.query, features_in(problem.value)
    rows = problem.likely_queries(most_queries) * query.shape[3] // problem.key.shape[3]
    if rows > MOST_ROWS or problem.batch_invariant or query.shape[4] not in WIDTHS or value_dim not in WIDTHS:
        return None
    if problem.mask.page_size % PAGE_RUN or problem.mask.bias is not None or problem.mask.keep is not None:
        return None
    device, blocks = query.get_device(), launching.multiprocessors(problem)
    size = blocks * decode_tiles.mailbox_bytes(value_dim)
    mailboxes = torch.empty(size, dtype=torch.uint8, device=query.device)
    coefficients = *(problem.key_coefficients or (None, None)), *(problem.value_coefficients or (None, None))
    key = most_queries, launching.signature(problem, *outputs, mailboxes, *coefficients)
    launches = _launches.get(key)
    if launches is None:
        launches = _launches.remember(key, _prepare(problem, outputs, rows, most_queries, blocks, mailboxes))
    if not launches:
        return None
    stream = driver.current_stream(device)
    launches[0](stream)
    return partial(_replay, launches, query.device, stream, size, mailboxes.data_ptr())


def _replay(launches: list[driver.Launch], device: torch.device, stream: int, size: int, address: int) -> bool:
    mailboxes = torch.empty(size, dtype=torch.uint8, device=device)
    return mailboxes.data_ptr() == address and launching.replay(launches, device.index, stream, False)


def variant_for(problem: Problem, out: Tensor, rows: int) -> Decode | None:
    query, key, value, mask = problem[:4]
    key_coding, value_coding = _coding(key, problem.key_coefficients), _coding(value, problem.value_coefficients)
    if key_coding is None or value_coding is None:
        return None
    if query.dtype is torch.float32 or query.dtype not in DTYPES or out.dtype not in DTYPES:
        return None
    if not all(records.is_aligned(tensor, 16) for tensor in (query, key, value, out)):
        return None
    outline = Outline(
        out.dtype,
        problem.sinks is not None,
        mask.paged,
        mask.k_starts is not None,
        problem.key_capacity > 4 * problem.long_sum,
    )
    return decode_tiles.choose(records.features_of(problem), key_coding, value_coding, rows, outline)


def _coding(codes: Tensor, coefficients: Coefficients | None) -> Coding | None:
    """It takes 8-bit codes with one scale for a head or a key, and INT4 with float16 scales and shifts."""
    if coefficients is None:
        return Coding(codes.dtype)
    scale, shift = coefficients
    groups = scale.shape[-1]
    if codes.dtype is torch.uint8:
        if shift is None or {scale.dtype, shift.dtype} != {torch.float16} or groups not in (1, 2, 4, 8):
            return None
    elif groups > 1 or shift is not None:
        return None
    elif not any(records.byte_strides(scale)[:2]):
        return Coding(codes.dtype, coefficient=scale.dtype)
    reachable = all(_can_copy(each) for each in coefficients if each is not None)
    return Coding(codes.dtype, groups, scale.dtype) if reachable and codes.shape[-1] >= 16 * groups else None


def _can_copy(coefficients: Tensor) -> bool:
    """A lone 16-bit coefficient is copied with its neighbour, so it must be in the same half of a word in each row."""
    steps = records.byte_strides(coefficients)[:2]
    aligned = records.is_aligned(coefficients, coefficients.shape[-1] * coefficients.itemsize)
    return aligned and all(step % 4 == 0 and step < 1 << 31 for step in steps)


def columns_for(kv_heads: int, blocks: int) -> int:
    """As many as leave few blocks idle."""
    fitting = (n for n in range(min(kv_heads, blocks), 0, -1) if kv_heads % n == 0 and blocks % n <= blocks // 16)
    return next(fitting)


def _prepare(
    problem: Problem, outputs: Outputs, rows: int, most_queries: int, blocks: int, mailboxes: Tensor
) -> list[driver.Launch]:
    query, key, value = problem[:3]
    variant = variant_for(problem, outputs.out, rows)
    if variant is None:
        return []
    all_kv_heads, sharing = key.shape[2] * key.shape[3], query.shape[3] // key.shape[3]
    columns, idle_steps = columns_for(all_kv_heads, blocks), ceil_div(IDLE_KEYS, variant.step_keys)
    most_units = (
        (math.prod(query.shape[:2]) * sharing // variant.rows + problem.sequences + 2) * all_kv_heads // columns
    )
    if most_units * (problem.key_capacity // variant.step_keys + 1 + idle_steps) > _MOST_STEPS:
        return []

    device, shared = query.get_device(), variant.shared_bytes
    driver.enter_context(device)
    join_cost = rows * decode_tiles.partial_row_bytes(variant.features.value_dim) / variant.step_bytes
    params = [
        _stored(key, problem.key_coefficients, variant.run),
        _stored(value, problem.value_coefficients, variant.run),
        records.strided(query),
        records.strided(outputs.out),
        records.mask(problem),
        records.scoring(problem),
        records.pages(problem),
        records.pointers(problem.sinks, outputs.lse, mailboxes),
        _MAILBOX_KEY,
        *map(records.divisor, (columns, key.shape[3], sharing)),
        struct.pack("4if", blocks // columns, all_kv_heads // columns, most_queries, idle_steps, join_cost),
    ]
    function, grid = function_of(variant, device, "attn_decode", shared), blocks // columns * columns
    packed = b"".join(params).ljust(variant.PARAMS_BYTES, b"\0")
    return [driver.Launch(function, device, grid, variant.threads, shared, packed, early=True)]


def _stored(codes: Tensor, coefficients: Coefficients | None, run: int) -> bytes:
    rows = records.operand(codes, run, box_columns=min(codes.shape[-1] * codes.itemsize // 2, CHUNK))
    return rows + b"".join(records.strided(each) for each in coefficients or () if each is not None).ljust(128, b"\0")
