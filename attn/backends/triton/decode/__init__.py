"""Decoding: few queries on many keys, which are shared out among all of the GPU's multiprocessors.

On the host, `tables` and `plan` choose tiles and the grid. In the first kernel, `pieces`, each program finds its
share by `schedule` and multiplies by `operands`, which reads codes through `unpack`. The second, `merge`, joins
what was split.

On Hopper the usual calls go to a CUDA kernel instead, which is built from `cuda_tiled`'s parts and lives with them.
"""

import functools
from collections.abc import Iterator

import torch

from attn.backends import cuda as cuda_tiled
from attn.backends.base import Backend, Refusal, Replay
from attn.backends.cuda import decode as decode_pass
from attn.backends.triton import tiled as triton_tiled
from attn.backends.triton.common import availability
from attn.backends.triton.common.availability import machine_refusals
from attn.core.facts import Facts
from attn.core.mask import MAX_LENGTH
from attn.core.problem import Gradients, Outputs, Problem, Upstream
from attn.core.target import target_of

__all__ = ["NAME", "backward", "backward_refusals", "forward", "forward_refusals", "machine_refusals", "reservations"]

NAME = "split_k"
BATCH_INVARIANT = True
MAX_HEAD_DIM = triton_tiled.MAX_HEAD_DIM + 64  # MLA's keys carry 64 positional features that its values lack
MAX_FLOAT32_DIM = 256
FEW_QUERIES = 16
FEW_QUERIES_ON_A_CACHE = 64  # a tree of draft tokens, say, which would leave most of the GPU idle in other kernels


def forward_refusals(facts: Facts) -> Iterator[Refusal]:
    if facts.needs_gradient:
        yield Refusal("is for inference, but a gradient is needed")
    if facts.dropout:
        yield Refusal("has no dropout")
    if facts.dtype is torch.float32 and max(facts.head_dim, facts.value_dim) > MAX_FLOAT32_DIM:
        yield Refusal(f"takes float32 with head dimensions up to {MAX_FLOAT32_DIM}")
    elif facts.head_dim > MAX_HEAD_DIM:
        yield Refusal(f"takes key head dimensions up to {MAX_HEAD_DIM}, not {facts.head_dim}")
    yield from triton_tiled.forward_refusals(facts._replace(head_dim=1))


def backward_refusals(facts: Facts) -> Iterator[Refusal]:
    yield Refusal("has no backward pass")


def reservations(facts: Facts) -> Iterator[Refusal]:
    yield from availability.reservations(facts)
    most = FEW_QUERIES_ON_A_CACHE if facts.cached and not facts.batch_invariant else FEW_QUERIES
    if facts.head_dim > triton_tiled.MAX_HEAD_DIM:
        return  # no other kernel takes it
    if facts.queries > most:
        share = f", so it takes only this batch's sequences of up to {FEW_QUERIES}" if may_be_mixed(facts) else ""
        yield Refusal(f"is for at most {most} queries in a sequence{share}")
    elif not (
        facts.many_keys or facts.heads_per_kv_head > 1 or facts.cached or facts.quantized or facts.batch_invariant
    ):
        yield Refusal("would have no keys to split and no heads to merge")


def may_be_mixed(facts: Facts) -> bool:
    """Whether sequences with few queries are worth taking from the kernel that runs the rest of the batch."""
    return facts.packed and (facts.cached or facts.batch_invariant) and facts.target.is_gpu


def forward(problem: Problem, outputs: Outputs, most_queries: int = MAX_LENGTH) -> Replay | None:
    """Leaves alone the rows of sequences with more than `most_queries`."""
    if has_cuda_kernel(problem.query.device) and (replay := decode_pass.forward(problem, outputs, most_queries)):
        return replay
    from attn.backends.triton.decode.pieces import compute_output

    compute_output(problem, outputs, most_queries)
    return None


def forward_beside(tiled: Backend, problem: Problem, outputs: Outputs) -> None:
    """Runs the sequences of a packed batch that have few queries, and has `tiled` run the others."""
    tiled.forward(problem._replace(spare_queries=FEW_QUERIES), outputs)
    forward(problem, outputs, FEW_QUERIES)


@functools.cache
def has_cuda_kernel(device: torch.device) -> bool:
    return not any(cuda_tiled.machine_refusals(target_of(device)))


def backward(problem: Problem, saved: Outputs, upstream: Upstream, gradients: Gradients) -> None:
    raise NotImplementedError("split_k has no backward pass")
