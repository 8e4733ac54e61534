"""A user's score function as Triton functions, the arguments that they take, and the helpers that they call."""

import functools
import hashlib
import inspect
import linecache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn.backends.triton.common.hidden import hide, reveal, reveal_wide, unspecialised
from attn.backends.triton.common.numerics import clamp, tanh, widen
from attn.scores.expression import Expression, ScoreMod
from attn.scores.triton import Captured, printed

CAPACITY = 256


class ScoreFunctions(NamedTuple):
    """As `attn.scores.triton` prints them."""

    value: tl.constexpr
    slope: tl.constexpr
    learn: tl.constexpr


def score_mod_params(score_mod: ScoreMod) -> tuple[ScoreFunctions, tuple[Any, ...]]:
    """The functions, and their `captured`."""
    expression, tensors, numbers, learned = score_mod
    slots = tuple(slot for slot in range(len(tensors)) if learned >> slot & 1)
    strides = ((slot, *each) for slot, tensor in enumerate(tensors) for each in enumerate(tensor.stride()))
    functions, captured = _compiled(
        expression, slots, frozenset((slot, dim) for slot, dim, step in strides if step == 1)
    )

    def argument(what: str, slot: int, dim: int) -> Any:
        if what == "tensor":
            return tensors[slot]
        if what in ("size", "stride"):
            return hide(tensors[slot].shape[dim] if what == "size" else tensors[slot].stride(dim))
        number: Any = numbers[slot]
        if what == "float":
            return unspecialised(number)
        return hide((number // (1 << 32) if what == "high" else number) % (1 << 32))

    return functions, tuple(argument(*each) for each in captured)


def gathered_bytes(score_mod: ScoreMod | None) -> int:
    """What the function loads for each score, which Triton's pipeline holds in shared memory as it does a bias."""
    if score_mod is None:
        return 0
    expression = score_mod.expression
    loads = [place for place, node in enumerate(expression.nodes) if node.op == "load"]
    by_score = [
        place for place in loads if "score" in (varies := expression.varies_with(place)) or {"i", "j"} <= varies
    ]
    return sum(score_mod.tensors[int(expression.nodes[place].literal)].itemsize for place in by_score)


@functools.lru_cache(maxsize=CAPACITY)
def _compiled(
    expression: Expression, learned: tuple[int, ...], unit_strides: frozenset[tuple[int, int]]
) -> tuple[ScoreFunctions, tuple[Captured, ...]]:
    source, captured = printed(expression, learned, unit_strides)
    helpers = reveal, reveal_wide, tanh, widen, in_range, add_at
    # Triton reads a function's source back by the name of its file, and its caches know only its module's name.
    digest = hashlib.sha256("".join([source, *(inspect.getsource(each.fn) for each in helpers)]).encode())
    module = f"{__name__}_{digest.hexdigest()[:32]}"
    linecache.cache[module] = (len(source), None, source.splitlines(keepends=True), module)
    namespace = {"__name__": module, "tl": tl, **{each.fn.__name__: each for each in helpers}}
    exec(compile(source, module, "exec"), namespace)
    return ScoreFunctions(*(tl.constexpr(triton.jit(namespace[name])) for name in ScoreFunctions._fields)), captured


@triton.jit
def in_range(index: tl.tensor, hidden_size: tl.tensor) -> tl.tensor:
    size = reveal(hidden_size)
    return clamp(tl.where(index < 0, index + size, index), 0, size - 1).to(tl.int32)


@triton.jit
def chained(dscores: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """Their product. The slope at a hidden score may be NaN."""
    return tl.where(dscores == 0, 0.0, dscores * slope)


@triton.jit
def add_at(gradient: tl.tensor, offsets: tl.tensor, dscores: tl.tensor, slope: tl.tensor) -> None:
    """Additions to one address wait for each other, so the tile first sums what it can."""
    shares = chained(dscores, slope)
    if offsets.numel == 1:
        tl.atomic_add(gradient + offsets, tl.sum(shares), sem="relaxed")
    else:
        for axis in tl.static_range(2):
            if offsets.shape[axis] == 1:
                shares = tl.sum(shares, axis, keep_dims=True)
        first = tl.min(offsets)
        if first == tl.max(offsets):  # as far from the diagonal, in a table of clamped distances
            tl.atomic_add(gradient + first, tl.sum(shares), sem="relaxed")
        else:
            tl.atomic_add(gradient + offsets, shares, shares != 0, sem="relaxed")
