"""Launches the decoding kernel, for the calls that it serves. `split_k` gives the others to its Triton kernels."""

import math
import os
import struct
from functools import partial

import torch
from torch import Tensor

from attn.backends.base import Replay
from attn.backends.cuda_tiled import decode_tiles, driver, launching, records
from attn.backends.cuda_tiled.decode_tiles import MOST_ROWS, WIDTHS, Coding, Decode
from attn.backends.cuda_tiled.variants import DTYPES, ceil_div, function_of
from attn.core.problem import Coefficients, Outputs, Problem
from attn.core.quantized import features_in

IDLE_KEYS = 32  # what starting a unit is taken to cost
EARLY = True
_MOST_STEPS = 1 << 30
_MAILBOX_KEY = os.urandom(8)

_launches: launching.Memo[list[driver.Launch]] = launching.Memo()


def forward(problem: Problem, outputs: Outputs, most_queries: int) -> Replay | None:
    """None if it does not take the call. It leaves alone the rows of sequences with more than `most_queries`."""
    query, value_dim = problem.query, features_in(problem.value)
    rows = problem.likely_queries(most_queries) * query.shape[3] // problem.key.shape[3]
    if rows > MOST_ROWS or problem.batch_invariant or query.shape[4] not in WIDTHS or value_dim not in WIDTHS:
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
    if key_coding is None or value_coding is None or mask.bias is not None or mask.keep is not None:
        return None
    if query.dtype is torch.float32 or query.dtype not in DTYPES or out.dtype not in DTYPES:
        return None
    if not all(records.is_aligned(tensor, 16) for tensor in (query, key, value, out)):
        return None
    features, sinks = records.features_of(problem), problem.sinks is not None
    return decode_tiles.choose(features, key_coding, value_coding, rows, out.dtype, sinks, mask.paged)


def _coding(codes: Tensor, coefficients: Coefficients | None) -> Coding | None:
    """None if the coefficients lie where the kernel's copies cannot reach."""
    if coefficients is None:
        return Coding(codes.dtype)
    scale, shift = coefficients
    groups, size = scale.shape[-1], scale.shape[-1] * scale.itemsize
    if groups == 1 and shift is None and not any(records.byte_strides(scale)[:2]):
        return Coding(codes.dtype, coefficient=scale.dtype)
    if groups not in (1, 2, 4) or codes.shape[-1] < 16 * groups:
        return None
    for tensor in (scale,) if shift is None else (scale, shift):
        # A lone 16-bit coefficient is copied with its neighbour, so it must be in the same half of a word in each row.
        reachable = records.is_aligned(tensor, size) and not any(step % 4 for step in records.byte_strides(tensor)[:2])
        if not reachable or tensor.dtype is not scale.dtype:
            return None
    return Coding(codes.dtype, groups, shift is not None, scale.dtype)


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

    join_cost = rows * decode_tiles.partial_row_bytes(variant.features.value_dim) / variant.step_bytes
    params = [
        records.strided(query),
        records.strided(outputs.out),
        _stored(key, problem.key_coefficients),
        _stored(value, problem.value_coefficients),
        records.mask(problem),
        records.scoring(problem),
        records.pages(problem),
        records.pointers(problem.sinks, outputs.lse, mailboxes),
        _MAILBOX_KEY,
        *map(records.divisor, (columns, key.shape[3], sharing)),
        struct.pack("4if", blocks // columns, all_kv_heads // columns, most_queries, idle_steps, join_cost),
    ]
    device, shared = query.get_device(), variant.shared_bytes
    driver.enter_context(device)
    function, grid = function_of(variant, device, "attn_decode", shared), blocks // columns * columns
    return [driver.Launch(function, device, grid, variant.threads, shared, b"".join(params), early=EARLY)]


def _stored(codes: Tensor, coefficients: Coefficients | None) -> bytes:
    tensors = (codes, *(coefficients or (None, None)))
    return b"".join(bytes(40) if tensor is None else records.strided(tensor) for tensor in tensors)
