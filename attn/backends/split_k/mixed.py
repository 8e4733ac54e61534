"""Mixed batches. Only the device knows which sequences are short, so a kernel hides their keys from the tiled one."""

import torch
import triton
import triton.language as tl

from attn.backends.triton_parts.arguments import Call, call_of, reveal
from attn.backends.triton_parts.launch import Tiles, launch
from attn.backends.triton_parts.sequence import locate_sequence
from attn.core.arithmetic import ceil_div
from attn.core.problem import Problem

BLOCK = tl.constexpr(128)


def without_keys_of_short_sequences(problem: Problem, most_queries: int) -> Problem:
    count = problem.sequences
    lengths = problem.query.new_empty(count, dtype=torch.int32)
    launch(lengths_kernel, ceil_div(count, BLOCK.value), Tiles(0, 0, 4, 1), call_of(problem), lengths, most_queries)
    return problem._replace(mask=problem.mask._replace(k_ends=None, k_lengths=lengths), spare_queries=most_queries)


@triton.jit
def lengths_kernel(call: Call, lengths: tl.tensor, most_queries: tl.constexpr) -> None:
    numbers = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sequences = locate_sequence(call, numbers)
    kept = tl.where(sequences.queries > most_queries, sequences.keys, 0)
    tl.store(lengths + numbers, kept, numbers < reveal(call.sizes.sequences))
