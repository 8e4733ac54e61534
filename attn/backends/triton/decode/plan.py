"""From a problem to the constants that the kernels are compiled for. None depends on a key length."""

import functools
import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from attn.backends.triton.common.launch import Tiles, dot_precision, launch_target, padded
from attn.backends.triton.common.score_mod import gathered_bytes
from attn.backends.triton.decode.tables import table_for
from attn.backends.triton.decode.tuning import Kind
from attn.core.bound import multiple_of
from attn.core.bound_tensor import broadcast_strides, row_alignment
from attn.core.problem import Coefficients, Problem
from attn.core.quantized import ENCODINGS, features_in
from attn.core.target import Target

LEAST_TILE = 16  # features or keys, for `tl.dot`
MOST_ROWS = 64
MOST_GROUPS = 8
MOST_SCORES = 4096  # in a tile


class Reader(NamedTuple):
    """How to read K or V. See `operands`."""

    planes: tl.constexpr  # codes in a 16-bit word, or 1 to read the tile as numbers
    groups: tl.constexpr
    method: tl.constexpr  # of `unpack`
    alignment: tl.constexpr  # of its rows, in bytes
    lone_halves: tl.constexpr  # a row's 16-bit coefficients are not side by side, and all rows start alike in a word


class DecodePlan(NamedTuple):
    key: Reader
    value: Reader
    heads: tl.constexpr  # query heads in a tile. Row r is query r // heads of head r % heads.
    block_m: tl.constexpr
    block_n: tl.constexpr
    # K's features are a block and perhaps a tail, so that 576 of them cost 512 + 64 and not 1024.
    block_k: tl.constexpr
    block_tail: tl.constexpr
    block_v: tl.constexpr
    value_in_key: tl.constexpr  # V is K's first block, and is loaded once
    precision: tl.constexpr
    long_sums: tl.constexpr
    ptx: tl.constexpr
    dependent_launch: tl.constexpr  # programmatic: each kernel starts while the one before it ends
    stages: tl.constexpr
    fold: tl.constexpr  # neighbouring keys that different threads hold
    scan: tl.constexpr  # sequences that a program measures at once


class Storage(NamedTuple):
    """What a plan needs to know of K or V."""

    features: int
    row_bytes: int
    groups: int = 0  # of coefficients; 0 if it holds numbers
    alignment: int = 0
    lone_halves: bool = False
    dtype: torch.dtype | None = None  # of its codes
    one_scale: bool = False  # for all of a head


def plan_for(problem: Problem) -> tuple[DecodePlan, Tiles, int]:
    """The plan, its launch settings and the programs for each multiprocessor."""
    query, key, value, mask = problem[:4]
    target = launch_target(query.device)
    return _plan(
        target,
        query.dtype,
        dot_precision(query.dtype, target),
        problem.sharing,
        1 if problem.batch_invariant else min(problem.likely_queries, MOST_ROWS),
        _storage(key, problem.key_coefficients),
        _storage(value, problem.value_coefficients),
        problem.value_in_key,
        sum(dense.itemsize for dense in mask.dense_terms) + gathered_bytes(problem.score_mod),
        mask.paged + mask.by_blocks,
        converts_fp8(target),
        problem.sums_many_keys or problem.batch_invariant,  # whose bits must not change with the size of the cache
    )


def converts_fp8(target: Target) -> bool:
    return target.capability >= 89


def _storage(tensor: Tensor, coefficients: Coefficients | None) -> Storage:
    width = tensor.shape[-1]
    if coefficients is None:
        return Storage(width, width * tensor.itemsize)
    alignment, groups = math.gcd(row_alignment(tensor) or 1, width), coefficients.scale.shape[-1]
    row_strides = [stride for each in coefficients[:2] if each is not None for stride in broadcast_strides(each)[:2]]
    even_rows = all(multiple_of(stride) % 2 == 0 for stride in row_strides)
    lone_halves, by_token = even_rows and (groups == 1 or coefficients.scale.stride(-1) != 1), any(row_strides)
    return Storage(
        features_in(tensor), width, groups, alignment, lone_halves, tensor.dtype, groups == 1 and not by_token
    )


@functools.cache
def _plan(
    target: Target,
    dtype: torch.dtype,
    precision: str,
    heads_per_kv_head: int,
    queries: int,
    key: Storage,
    value: Storage,
    aliased: bool,
    dense_bytes: int,
    indirections: int,
    fp8_hardware: bool,
    long_sums: bool,
) -> tuple[DecodePlan, Tiles, int]:
    table = table_for(target)
    key_planes, key_groups = _reading(key, dtype)
    value_planes, value_groups = _reading(value, dtype)
    block_k, block_tail = _blocks(key.features, LEAST_TILE * key_planes)
    block_v = max(padded(value.features), LEAST_TILE * value_planes)
    value_in_key = aliased and value.features == block_k == block_v

    kind: Kind = "coded" if key_planes > 1 or value_planes > 1 else "plain"
    if key_planes == value_planes == 4 and "int4" in table:
        kind = "int4"

    groups, width = max(key_groups, value_groups), max(block_k, block_v) * dtype.itemsize // 2
    least_rows = max(1, table[kind].least_rows // min(key_groups, value_groups))
    most_rows = max(least_rows, min(MOST_ROWS, table["large"].most_results // width) // groups)
    heads = max(count for count in range(1, most_rows + 1) if heads_per_kv_head % count == 0)
    block_m = min(max(least_rows, 1 << (heads * queries - 1).bit_length()), most_rows)

    if max(block_m * groups, LEAST_TILE) * width > LEAST_TILE * 256:
        kind = "latent" if kind == "plain" and value_in_key and "latent" in table else "large"
    tuning = table[kind]
    key_bytes = _bytes_held(key_planes, block_k + block_tail, dtype)
    value_bytes = 0 if value_in_key else _bytes_held(value_planes, block_v, dtype)
    fitting = tuning.step_bytes // (key_bytes + value_bytes + dense_bytes * block_m)
    keys = min(fitting, tuning.most_keys, MOST_SCORES // (block_m * groups))
    block_n = 1 << max(keys, LEAST_TILE).bit_length() - 1
    stages = tuning.stages
    if fitting < block_n:  # even the shortest step is over the budget
        stages = max(1, stages * fitting // block_n)
    elif fitting >= 2 * block_n and stages > 1:  # with short steps, more must be on their way to fill the bus
        stages += 1
    stages += indirections * (stages - 1)  # Triton shares them among the list of tiles, the page table and the keys.

    nvidia, dependent_launch = target.platform == "cuda", target.has_dependent_launch
    key_method = value_method = "software"
    if key.dtype is ENCODINGS["int4"].dtype and dtype is torch.bfloat16:
        key_method = "biased"  # Only for K, whose sums are short and whose other operand is not rounded.
    if fp8_hardware and key.dtype is ENCODINGS["fp8_e4m3"].dtype and dtype is torch.float16:
        key_method = "hardware"
    if nvidia and value.dtype is ENCODINGS["fp8_e4m3"].dtype and value.one_scale and value_planes > 1:
        value_method = "hardware" if fp8_hardware else "shrunk"

    def reader(storage: Storage, planes: int, groups: int, method: str) -> Reader:
        lone_halves = storage.lone_halves and target.platform != "rocm"
        return Reader(*map(tl.constexpr, (planes, groups, method, storage.alignment, lone_halves)))

    constants = heads, block_m, block_n, block_k, block_tail, block_v, value_in_key, precision, long_sums, nvidia
    plan = DecodePlan(
        reader(key, key_planes, key_groups, key_method),
        reader(value, value_planes, value_groups, value_method),
        *map(tl.constexpr, (*constants, dependent_launch, stages, min(block_n, 8 * tuning.warps), 64 * tuning.warps)),
    )
    options = tuning.options + ((("launch_pdl", True),) if dependent_launch else ())
    return plan, Tiles(block_m, block_n, tuning.warps, stages, options=options), tuning.resident


def _reading(storage: Storage, dtype: torch.dtype) -> tuple[int, int]:
    """A Reader's planes and groups."""
    groups = storage.groups
    if dtype.itemsize == 2 and storage.alignment >= 2 and groups <= MOST_GROUPS and groups.bit_count() == 1:
        return 2 * storage.features // storage.row_bytes, groups
    return 1, 1


def _blocks(features: int, least: int) -> tuple[int, int]:
    whole = max(padded(features), least)
    tail = max(padded(features - whole // 2), least)
    return (whole // 2, tail) if tail < whole // 2 < features and whole >= 128 else (whole, 0)


def _bytes_held(planes: int, features: int, dtype: torch.dtype) -> int:
    """For each key of a tile."""
    return features * dtype.itemsize // planes
