"""When the tiles of Hopper's backward pass add to dQ in turn, and how they are then scheduled."""

import math
from typing import NamedTuple

from attn.backends.cuda import division, launch, params
from attn.backends.cuda.backward_tiles import Backward
from attn.core.arithmetic import ceil_div
from attn.core.bound import later, most
from attn.core.problem import Problem

# Each tile in a chain delays the kernel's end by about as long as a pass over so many bytes of dQ's sums takes.
_BYTES_FOR_A_TURN = 10 << 20
_LONGEST_ROUNDED_CHAIN = 4  # the tile that rounds takes twice as long as the others
_STEPS_BEHIND, _FEWEST_HEADS_ABREAST = 2.5, 8


class Turns(NamedTuple):
    ordered: bool
    rounds: bool  # the last tile rounds the sum


def choose(problem: Problem, tiles: Backward, head_step: int, deterministic: bool) -> Turns:
    """Unless the order is asked for, it must spare more in passes over the sums than it costs in waiting."""
    if tiles.features.listed:
        return Turns(False, False)
    # The tiles that add to one query. A window may lie across one more.
    keys = tiles.tile_keys
    chain = min(ceil_div(problem.longest_keys, keys), ceil_div(problem.mask.most_in_band, keys) + 1)
    # A cluster shares the rounding. Without a band, the next heads' tiles follow a slow one too closely.
    rounds = tiles.can_round and chain <= _LONGEST_ROUNDED_CHAIN * (2 if tiles.clustered or problem.mask.banded else 1)
    spared = (1 + rounds) * 4 * math.prod(map(most, problem.query.shape))
    ordered = deterministic or spared >= (chain - 1) * head_step * _BYTES_FOR_A_TURN
    return Turns(ordered, ordered and rounds)


def order(problem: Problem, variant: Backward, head_step: int) -> params.Fields:
    """The fields of `Schedule` that differ for tiles that take turns."""
    clusters = launch.clusters(problem, variant)
    if problem.mask.banded:
        return {"tail": clusters}  # the short tiles come first, so more of them would even nothing out
    steps = head_step * ceil_div(division.mean_queries(problem), variant.block_queries)
    return {"section": later(_heads_abreast, steps, clusters)}


def _heads_abreast(steps: int, clusters: int) -> int:
    """How many heads to interleave where there is no band, for tiles of so many steps.

    A tile runs some steps behind the one before it in its head. Unless other heads' tiles fill that time, it waits.
    But any more heads than that push each other's sums out of L2.
    """
    return max(math.ceil(_STEPS_BEHIND * clusters / steps), _FEWEST_HEADS_ABREAST)
