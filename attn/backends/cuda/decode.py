"""Launches the decoding kernel, and says which calls it takes."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor

from attn.backends.base import Refusal
from attn.backends.cuda import decode_tiles, launch, params
from attn.backends.cuda.decode_tiles import MOST_ROWS, PAGE_RUN, WIDTHS, Coding, Decode, Outline
from attn.backends.cuda.variants import CHUNK
from attn.core.arithmetic import ceil_div
from attn.core.bound import most, multiple_of
from attn.core.bound_tensor import row_alignment
from attn.core.problem import Coefficients, Outputs, Problem

IDLE_KEYS = 128  # what starting a unit is taken to cost
_MOST_STEPS = 1 << 30  # the kernel counts them in 32 bits
_FEWEST_WARPS = 4  # among which a split's keys are shared
_MAILBOX_KEY = int.from_bytes(os.urandom(8), "little")


def refusals(problem: Problem, out: Tensor) -> Iterator[Refusal]:
    mask = problem.mask
    if _rows(problem) > MOST_ROWS:
        yield Refusal(f"takes up to {MOST_ROWS} queries times query heads for each KV head, not {_rows(problem)}")
    for width in dict.fromkeys((problem.query.shape[-1], out.shape[-1])):
        if width not in WIDTHS:
            yield Refusal(f"takes head dimensions {WIDTHS}, not {width}")
    if mask.page_size % PAGE_RUN:
        yield Refusal(f"takes pages whose size is a multiple of {PAGE_RUN}, not {mask.page_size}")
    if mask.dense_terms:
        yield Refusal("takes no tensor bias or mask")
    if None in _codings(problem):
        yield Refusal("takes 8-bit codes with one scale for a head or a key, and INT4 with float16 scales and shifts")
    # Bounds that hold for any variant: tiles of 8 rows or more, steps of 16 keys or more.
    rows = most(problem.query.shape[0]) * most(problem.query.shape[1]) * problem.sharing
    units = (rows // 8 + most(problem.sequences) + 1) * _heads_per_column(problem)
    if units * ((most(problem.key_capacity) + IDLE_KEYS) // 16 + 2) > _MOST_STEPS:
        yield Refusal("counts its steps in 32 bits, and this call may have more")


def _rows(problem: Problem) -> int:
    return problem.likely_queries * problem.sharing


def _codings(problem: Problem) -> tuple[Coding | None, Coding | None]:
    return _coding(problem.key, problem.key_coefficients), _coding(problem.value, problem.value_coefficients)


def _coding(codes: Tensor, coefficients: Coefficients | None) -> Coding | None:
    if coefficients is None:
        return Coding(codes.dtype)
    scale, shift, small_strides = coefficients
    groups = scale.shape[-1]
    if codes.dtype is torch.uint8:
        if shift is None or {scale.dtype, shift.dtype} != {torch.float16} or groups not in (1, 2, 4, 8):
            return None
    elif groups > 1 or shift is not None:
        return None
    elif not any(params.byte_strides(scale)[:2]):
        return Coding(codes.dtype, coefficient=scale.dtype)
    reachable = small_strides and all(_can_copy(each) for each in (scale, shift) if each is not None)
    return Coding(codes.dtype, groups, scale.dtype) if reachable and codes.shape[-1] >= 16 * groups else None


def _can_copy(coefficients: Tensor) -> bool:
    """A lone 16-bit coefficient is copied with its neighbour, so it must be in the same half of a word in each row."""
    aligned = row_alignment(coefficients) >= coefficients.shape[-1] * coefficients.itemsize
    return aligned and all(multiple_of(step) % 4 == 0 for step in params.byte_strides(coefficients)[:2])


def variant_for(problem: Problem, out: Tensor) -> Decode:
    mask, (key_coding, value_coding) = problem.mask, _codings(problem)
    assert key_coding is not None and value_coding is not None
    long_sums = most(problem.key_capacity) > _FEWEST_WARPS * problem.long_sum
    outline = Outline(out.dtype, problem.sinks is not None, mask.paged, mask.k_starts is not None, long_sums)
    return decode_tiles.choose(params.features_of(problem), key_coding, value_coding, _rows(problem), outline)


def columns_for(kv_heads: int, blocks: int) -> int:
    """As many as leave few blocks idle."""
    fitting = (n for n in range(min(kv_heads, blocks), 0, -1) if kv_heads % n == 0 and blocks % n <= blocks // 16)
    return next(fitting)


def _heads_per_column(problem: Problem) -> int:
    kv_heads = problem.key.shape[2] * problem.key.shape[3]
    return kv_heads // columns_for(kv_heads, launch.multiprocessors(problem))


def forward(problem: Problem, outputs: Outputs) -> None:
    query, key, value = problem[:3]
    variant, blocks = variant_for(problem, outputs.out), launch.multiprocessors(problem)
    value_dim, columns = variant.features.value_dim, columns_for(key.shape[2] * key.shape[3], blocks)
    mailboxes = query.new_empty(blocks * decode_tiles.mailbox_bytes(value_dim) // query.itemsize)
    stream_k = {
        "columns": params.divisor(columns),
        "kv_heads_per_group": params.divisor(key.shape[3]),
        "heads_per_kv_head": params.divisor(problem.sharing),
        "workers": blocks // columns,
        "heads_per_column": _heads_per_column(problem),
        "most_queries": problem.most_queries,
        "idle_steps": ceil_div(IDLE_KEYS, variant.step_keys),
        "combine_cost": _rows(problem) * decode_tiles.partial_row_bytes(value_dim) / variant.step_bytes,
    }
    fields = {
        "k": _stored(key, problem.key_coefficients, variant.run),
        "v": _stored(value, problem.value_coefficients, variant.run),
        "q": params.strided(query),
        "out": params.strided(outputs.out),
        "mask": params.mask(problem),
        "scoring": params.scoring(problem),
        "pages": params.pages(problem),
        "sinks": params.address(problem.sinks),
        "lse": params.address(outputs.lse),
        "mailboxes": params.address(mailboxes),
        "key": _MAILBOX_KEY,
        "stream_k": stream_k,
    }
    shape = blocks // columns * columns, variant.threads, variant.shared_bytes
    launch.launch(variant, "attn_decode", problem, *shape, variant.struct("Params").pack(fields), dependent=True)


def _stored(codes: Tensor, coefficients: Coefficients | None, run: int) -> params.Fields:
    rows = params.operand(codes, run, box_columns=min(codes.shape[-1] * codes.itemsize // 2, CHUNK))
    return {
        "rows": rows,
        "coefficients": [params.strided(each) for each in (coefficients or ())[:2] if each is not None],
    }
