"""When the tiles of Hopper's backward pass add to dQ in turn, and how they are then scheduled."""

import math
from typing import NamedTuple

from attn.backends.cuda import params
from attn.core.arithmetic import ceil_div
from attn.core.bound import most
from attn.core.problem import Problem

# Each tile in a chain delays the kernel's end by about as long as a pass over so many bytes of dQ's sums takes.
_BYTES_FOR_A_TURN = 10 << 20
_LONGEST_ROUNDED_CHAIN = 4  # the tile that rounds takes twice as long as the others
_STEPS_BEHIND, _FEWEST_HEADS_ABREAST = 4, 16


class Turns(NamedTuple):
    ordered: bool
    rounds: bool  # the last tile rounds the sum


def choose(problem: Problem, tile_keys: int, head_step: int, deterministic: bool) -> Turns:
    """Unless the order is asked for, it must spare more in passes over the sums than it costs in waiting."""
    if params.features_of(problem).listed:
        return Turns(False, False)
    # The tiles that add to one query. A window may lie across one more.
    chain = min(ceil_div(problem.longest_keys, tile_keys), ceil_div(problem.mask.most_in_band, tile_keys) + 1)
    rounds = chain <= _LONGEST_ROUNDED_CHAIN
    spared = (1 + rounds) * 4 * math.prod(map(most, problem.query.shape))
    ordered = deterministic or spared >= (chain - 1) * head_step * _BYTES_FOR_A_TURN
    return Turns(ordered, ordered and rounds)


def heads_abreast(steps: int, blocks: int) -> int:
    """How many heads to interleave where there is no band, for tiles of so many steps.

    A tile runs some steps behind the one before it in its head. Unless other heads' tiles fill that time, it waits.
    """
    return max(ceil_div(_STEPS_BEHIND * blocks, steps), _FEWEST_HEADS_ABREAST)
