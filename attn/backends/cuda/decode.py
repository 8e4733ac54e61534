"""Launches the decoding kernel, and says which calls it takes."""

import dataclasses
import os
from collections.abc import Iterator

from torch import Tensor

from attn.backends.base import Refusal
from attn.backends.cuda import decode_tiles, launch, params
from attn.backends.cuda.codings import codings
from attn.backends.cuda.decode_tiles import PAGE_RUN, Decode, Outline
from attn.core.arithmetic import ceil_div
from attn.core.bound import most
from attn.core.problem import Coefficients, Outputs, Problem

IDLE_KEYS = 128  # what starting a unit is taken to cost
_MOST_STEPS = 1 << 30  # the kernel counts them in 32 bits
_MAILBOX_KEY = int.from_bytes(os.urandom(8), "little")


def refusals(problem: Problem, out: Tensor) -> Iterator[Refusal]:
    mask, widths, (key, value) = problem.mask, (problem.query.shape[-1], out.shape[-1]), codings(problem)
    if key is None or value is None:
        yield Refusal("takes 8-bit codes with one scale for a head or a key, and INT4 with float16 scales and shifts")
    elif _rows(problem) > (rows := decode_tiles.most_rows(*widths, key, value)):
        yield Refusal(f"takes up to {rows} queries times query heads for each KV head, not {_rows(problem)}")
    for coding, width in dict.fromkeys(zip((key, value), widths, strict=True)):
        if coding is not None and width not in (taken := decode_tiles.widths(coding)):
            yield Refusal(f"takes head dimensions that are multiples of {taken.step} up to {taken[-1]}, not {width}")
    if mask.page_size % PAGE_RUN:
        yield Refusal(f"takes pages whose size is a multiple of {PAGE_RUN}, not {mask.page_size}")
    if mask.dense_terms:
        yield Refusal("takes no tensor bias or mask")
    yield from step_refusals(problem, most(problem.key_capacity), problem.sharing)


def step_refusals(problem: Problem, keys: int, heads_in_a_unit: int) -> Iterator[Refusal]:
    """By bounds that hold for any variant: tiles of 8 rows or more, and steps of 16 keys or more."""
    queries = most(problem.query.shape[0]) * most(problem.query.shape[1])
    tiles = queries if problem.mask.indices is not None else queries * heads_in_a_unit // 8
    units = (tiles + most(problem.sequences) + 1) * stream_k(problem, heads_in_a_unit, 16, 0)["heads_per_column"]
    if units * ((keys + IDLE_KEYS) // 16 + 2) > _MOST_STEPS:
        yield Refusal("counts its steps in 32 bits, and this call may have more")


def _rows(problem: Problem) -> int:
    return problem.likely_queries * problem.sharing


def variant_for(problem: Problem, out: Tensor) -> Decode:
    mask, (key_coding, value_coding) = problem.mask, codings(problem)
    assert key_coding is not None and value_coding is not None
    outline = Outline(out.dtype, problem.sinks is not None, mask.paged, mask.k_starts is not None)
    variant = decode_tiles.choose(params.features_of(problem), key_coding, value_coding, _rows(problem), outline)
    return dataclasses.replace(variant, long_sums=most(problem.key_capacity) > variant.steps * problem.long_sum)


def columns_for(kv_heads: int, blocks: int) -> int:
    """As many as leave few blocks idle."""
    fitting = (n for n in range(min(kv_heads, blocks), 0, -1) if kv_heads % n == 0 and blocks % n <= blocks // 16)
    return next(fitting)


def stream_k(problem: Problem, heads_in_a_unit: int, step_keys: int, combine_cost: float) -> params.Fields:
    (_, _, groups, heads, _), blocks = problem.query.shape, launch.multiprocessors(problem)
    kv_heads = heads // heads_in_a_unit
    columns = columns_for(groups * kv_heads, blocks)
    return {
        "columns": params.divisor(columns),
        "kv_heads_per_group": params.divisor(kv_heads),
        "heads_per_kv_head": params.divisor(heads_in_a_unit),
        "workers": blocks // columns,
        "heads_per_column": groups * kv_heads // columns,
        "most_queries": problem.most_queries,
        "idle_steps": ceil_div(IDLE_KEYS, step_keys),
        "combine_cost": combine_cost,
    }


def blocks_of(stream_k: params.Fields) -> int:
    return stream_k["workers"] * stream_k["columns"]["value"]


def forward(problem: Problem, outputs: Outputs) -> None:
    query, key, value = problem[:3]
    variant = variant_for(problem, outputs.out)
    value_dim = variant.features.value_dim
    combine_cost = _rows(problem) * decode_tiles.partial_row_bytes(value_dim) / variant.step_bytes
    ranges = stream_k(problem, problem.sharing, variant.step_keys, combine_cost)
    mailboxes = query.new_empty(blocks_of(ranges) * variant.mailbox_bytes // query.itemsize)
    fields = {
        "k": _stored(key, problem.key_coefficients, variant.run, variant.key.box_columns(query.shape[-1])),
        "v": _stored(value, problem.value_coefficients, variant.run, variant.value.box_columns(value_dim)),
        "q": params.strided(query),
        "out": params.strided(outputs.out),
        "mask": params.mask(problem),
        "scoring": params.scoring(problem),
        "pages": params.pages(problem),
        "sinks": params.address(problem.sinks),
        "lse": params.address(outputs.lse),
        "mailboxes": params.address(mailboxes),
        "key": _MAILBOX_KEY,
        "stream_k": ranges,
    }
    shape = blocks_of(ranges), variant.threads, variant.shared_bytes
    launch.launch(variant, "attn_decode", problem, *shape, variant.struct("Params").pack(fields), dependent=True)


def _stored(codes: Tensor, coefficients: Coefficients | None, run: int, box_columns: int) -> params.Fields:
    rows = params.operand(codes, run, box_columns)
    return {
        "rows": rows,
        "coefficients": [params.strided(each) for each in (coefficients or ())[:2] if each is not None],
    }
