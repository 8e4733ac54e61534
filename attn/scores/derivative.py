"""Differentiates a program forwards, so that a branch which `where` does not choose adds nothing, not even a NaN."""

import math
from collections.abc import Callable
from typing import Any

from attn.scores.terms import Term, where

# From an operand and the result, the factor on the operand's derivative.
_SLOPES: dict[str, Callable[[Term, Term], Any]] = {
    "neg": lambda x, y: -1.0,
    "abs": lambda x, y: where(x < 0, -1.0, x > 0),
    "exp": lambda x, y: y,
    "exp2": lambda x, y: math.log(2) * y,
    "log": lambda x, y: 1 / x,
    "log2": lambda x, y: math.log2(math.e) / x,
    "sqrt": lambda x, y: 0.5 / y,
    "rsqrt": lambda x, y: -0.5 * y * y * y,
    "tanh": lambda x, y: 1 - y * y,
    "sin": lambda x, y: x.apply("cos"),
    "cos": lambda x, y: -x.apply("sin"),
    "erf": lambda x, y: 2 / math.sqrt(math.pi) * (-x * x).apply("exp"),
}


def derivative(result: Term, by: Term) -> Term | None:
    """None if `result` does not vary with `by`."""
    terms = list(result.program.terms.values())
    found = {by.place: result.program.of(1.0)}
    for term in terms[by.place + 1 : result.place + 1]:
        operands = term.node.operands
        if term.type == "float" and any(place in found for place in operands):
            own = _chained(term, [terms[place] for place in operands], [found.get(place) for place in operands])
            if own is not None:
                found[term.place] = own
    return found.get(result.place)


def _chained(term: Term, operands: list[Term], changes: list[Term | None]) -> Term | None:
    op, factors = term.node.op, list[Any]()
    if op == "where":
        return where(operands[0], changes[1] or 0.0, changes[2] or 0.0)
    if op in _SLOPES:
        factors = [_SLOPES[op](operands[0], term)]
    elif op in ("add", "sub"):
        factors = [1.0, 1.0 if op == "add" else -1.0]
    elif op == "mul":
        factors = operands[::-1]
    elif op == "div":
        factors = [1 / operands[1], -term / operands[1]]
    parts = [change * factor for change, factor in zip(changes, factors, strict=False) if change is not None]
    return sum(parts[1:], parts[0]) if parts else None
