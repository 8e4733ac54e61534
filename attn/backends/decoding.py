"""Which calls go to the decoding kernels, the two implementations of `split_k`."""

from collections.abc import Iterator

from attn.backends.base import Refusal, Spec
from attn.core.problem import Problem

BACKEND = "split_k"
FEW_KEYS = 256  # too few to share among multiprocessors
FEW_QUERIES = 16
FEW_QUERIES_ON_A_CACHE = 64  # a tree of draft tokens, say, which would leave most of the GPU idle in other kernels


def refusals(spec: Spec) -> Iterator[Refusal]:
    if spec.direction == "backward":
        yield Refusal("has no backward pass")
    elif spec.needs_gradient:
        yield Refusal("is for inference, but a gradient is needed")
    if spec.direction == "forward" and spec.problem.dropout is not None:
        yield Refusal("has no dropout")


def reservations(spec: Spec, widest: int | None = None) -> Iterator[Refusal]:
    """There are none past a head dim of `widest`, which no tiled kernel takes."""
    problem = spec.problem
    if widest is not None and problem.query.shape[-1] > widest:
        return
    most = FEW_QUERIES_ON_A_CACHE if problem.mask.cached and not problem.batch_invariant else FEW_QUERIES
    if problem.longest_queries > most:
        share = f", so it takes only this batch's sequences of up to {FEW_QUERIES}" if may_be_mixed(spec) else ""
        yield Refusal(f"is for at most {most} queries in a sequence{share}")
    elif not _has_something_to_gain(problem):
        yield Refusal("would have no keys to split and no heads to merge")


def may_be_mixed(spec: Spec) -> bool:
    """Whether sequences with few queries are worth taking from the kernel that runs the rest of the batch."""
    mask = spec.problem.mask
    return mask.packed and (mask.cached or spec.problem.batch_invariant) and spec.target.is_gpu


def _has_something_to_gain(problem: Problem) -> bool:
    special = problem.mask.cached or problem.quantized or problem.batch_invariant
    return special or problem.sharing > 1 or problem.longest_keys > FEW_KEYS
