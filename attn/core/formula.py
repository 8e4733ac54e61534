"""`Formula`: a function of a call's tensors, or a derivative of one, of any order."""

import enum
import functools
import json
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeVar

_Item = TypeVar("_Item")


class Layout(enum.Enum):
    """How an operand or a result is indexed. A derivative has the layout of what it belongs to."""

    ROWS = enum.auto()  # like the query
    KEYS = enum.auto()  # like the key
    SCORES = enum.auto()  # like a bias
    HEADS = enum.auto()  # like the sinks
    LSE = enum.auto()
    CHOSEN = enum.auto()  # like the scores, with only the chosen rows
    WHOLE = enum.auto()  # every tile reads all of it


def operand_layouts(captured: int = 0) -> list[Layout]:
    """Of the query, key, value, bias, sinks and second bias, and of so many tensors that a score function captures."""
    return [
        Layout.ROWS,
        Layout.KEYS,
        Layout.KEYS,
        Layout.SCORES,
        Layout.HEADS,
        Layout.SCORES,
        *[Layout.WHOLE] * captured,
    ]


class Operation(NamedTuple):
    """One differentiation. It appends operands: a tangent for each of `inputs`, or a gradient for each of `outputs`."""

    inputs: Sequence[int]  # the operands that it differentiates by
    outputs: Sequence[int] | None = None  # the results that it pulls back from, or None in forward mode


class Formula(NamedTuple):
    """Its first operands are a call's differentiable tensors, of which some may be None.

    "attention" gives the output and the LSE, "weights" the probabilities of the chosen rows, and "sums" their sum for
    each key, with the query heads that share the key for features.
    """

    function: Literal["attention", "weights", "sums"]
    steps: tuple[Operation, ...] = ()

    def then(self, step: Operation) -> "Formula":
        return Formula(self.function, (*self.steps, step))

    def follow(self, operands: Sequence[_Item], results: Sequence[_Item]) -> tuple[list[_Item], list[_Item]]:
        """From something that is known of the function's operands and results, such as layouts, to the formula's."""
        operands, results = list(operands), list(results)
        for step in self.steps:
            varied = [operands[index] for index in step.inputs]
            if step.outputs is None:
                operands += varied
            else:
                operands, results = operands + [results[index] for index in step.outputs], varied
        return operands, results

    @property
    def text(self) -> str:
        """The form in which it crosses a torch op."""
        return json.dumps(self)


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Formula:
    function, steps = json.loads(text)
    return Formula(function, tuple(Operation(*step) for step in steps))
