"""The functions of `rules.py` in the CuTe DSL. Indices are short vectors, and FlashAttention-4 fixes their names."""

import functools

import cutlass
from cutlass import cute
from flash_attn.cute.utils import scalar_to_ssa

from benchmarks.rules import IMAGE_WIDTH, RADIUS


@cute.jit
def alibi(score, b, h, q_idx, kv_idx, seqlen_info, aux_tensors):
    return score + scalar_to_ssa(aux_tensors[0][h[0]], cutlass.Float32) * (kv_idx - q_idx).to(cutlass.Float32)


@cute.jit
def unchanged_gradient(grad, score, b, h, q_idx, kv_idx, seqlen_info, aux_tensors):
    """For a function that only adds to the score. FlashAttention-4 derives none itself."""
    return grad


@cute.jit
def documents(b, h, q_idx, kv_idx, seqlen_info, aux_tensors):
    of_query = scalar_to_ssa(aux_tensors[0][q_idx[0]], cutlass.Int32)
    of_key = scalar_to_ssa(aux_tensors[0][kv_idx[0]], cutlass.Int32)
    return (kv_idx <= q_idx) & (of_query == of_key)


@functools.cache
def prefix(length):
    @cute.jit
    def visible(b, h, q_idx, kv_idx, seqlen_info, aux_tensors):
        return (kv_idx <= q_idx) | (kv_idx < scalar_to_ssa(length, cutlass.Int32))

    return visible


@cute.jit
def natten(b, h, q_idx, kv_idx, seqlen_info, aux_tensors):
    width = scalar_to_ssa(IMAGE_WIDTH, cutlass.Int32)
    most = scalar_to_ssa(RADIUS, cutlass.Int32)
    least = scalar_to_ssa(-RADIUS, cutlass.Int32)
    down = q_idx // width - kv_idx // width
    across = q_idx % width - kv_idx % width
    return (down >= least) & (down <= most) & (across >= least) & (across <= most)
