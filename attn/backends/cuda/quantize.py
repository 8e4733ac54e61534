"""Launches the kernels that make the 8-bit operands of a call with `precision=`."""

import dataclasses

import torch
from torch import Tensor

from attn.backends.cuda import launch, params
from attn.backends.cuda.variants import Features, Variant
from attn.core import blockscaled
from attn.core.blockscaled import KeyBlocks, QueryRows
from attn.core.problem import Problem

FORMAT_CONSTANTS = {
    name: getattr(blockscaled, name)
    for name in ("BLOCK", "CENTRE_SAMPLES", "SIGN_HASH", "SMALLEST_SCALE", "WIDEST_ROTATION")
} | {
    "LARGEST_INT8": blockscaled.LARGEST_CODE[torch.int8],
    "LARGEST_E4M3": blockscaled.LARGEST_CODE[torch.float8_e4m3fn],
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantizer(Variant):
    FILE = "sm90/quantize.cu"

    integer_scores: bool = False

    @property
    def threads(self) -> int:
        return 2 * blockscaled.BLOCK

    @property
    def shared_bytes(self) -> int:
        """Of the kernel that finds the centres."""
        return 4 * blockscaled.CENTRE_SAMPLES * (self.features.head_dim + 1)

    def constants(self) -> dict[str, object]:
        return super().constants() | FORMAT_CONSTANTS


def choose(features: Features, integer_scores: bool) -> Quantizer:
    own = Features(features.element, features.head_dim, features.value_dim, features.packed, features.ragged)
    resident = 1 if max(features.head_dim, features.value_dim) > 128 else 2
    return Quantizer(features=own, integer_scores=integer_scores, resident_blocks=resident)


def quantize_keys(problem: Problem, blocks: KeyBlocks) -> None:
    variant = choose(params.features_of(problem), blocks.keys.dtype is torch.int8)
    batches, groups, heads, slots = blocks.keys.shape[:4]
    fields = {
        **_fields(problem, problem.key, slots, blocks),
        "values": params.strided(problem.value),
        "codes": blocks.keys.data_ptr(),
        "value_codes": blocks.values.data_ptr(),
        "scales": blocks.scales.data_ptr(),
        "value_scales": blocks.scales.data_ptr() + blocks.scales.stride(0) * blocks.scales.itemsize,
    }
    packed, threads = variant.struct("Params").pack(fields), variant.threads
    centres, jobs = problem.sequences * (groups * heads), batches * slots * (2 * groups * heads)
    launch.launch(variant, "attn_find_centres", problem, centres, threads, variant.shared_bytes, packed)
    launch.launch(variant, "attn_quantize_keys", problem, jobs, threads, threads // 8, packed, dependent=True)


def quantize_queries(problem: Problem, blocks: KeyBlocks, rows: QueryRows) -> None:
    variant = choose(params.features_of(problem), blocks.keys.dtype is torch.int8)
    batches, queries, groups, heads, _ = problem.query.shape
    slots = blockscaled.slots_for(queries, problem.mask)
    fields = _fields(problem, problem.query, slots, blocks)
    packed = variant.struct("Params").pack(fields | {"codes": rows.codes.data_ptr(), "scales": rows.terms.data_ptr()})
    jobs = batches * slots * (groups * heads)
    launch.launch(variant, "attn_quantize_queries", problem, jobs, variant.threads, 0, packed)


def _fields(problem: Problem, tensor: Tensor, slots: int, blocks: KeyBlocks) -> params.Fields:
    groups, heads = tensor.shape[2:4]
    return {
        "rows": params.strided(tensor),
        "mask": params.mask(problem),
        "centres": blocks.centres.data_ptr(),
        "slots": params.divisor(slots),
        "heads": params.divisor(groups * heads),
        "heads_per_group": params.divisor(heads),
        "heads_per_centre": params.divisor(heads // blocks.centres.shape[2]),
    }
