"""`Expression`: a score function and its derivatives, as a program in a small closed set of operations.

Each node is one scalar, and names its operands by their places, which are earlier. Its type is "bool", "int32", "int64"
or "float", which is float32, or float64 in a float64 call. Nothing is converted but by `cast`, and no int32 overflows
while `i` and `j` stay below 2 ** 29. In the table T is any type, N any but bool, and I an integer.

    score                -> float   after scale, softcap, bias and ALiBi, in natural units
    b h i j              -> int32   the sequence, the query head across groups, and the places inside the sequence
    number               -> N       `ScoreMod.numbers[literal]`
    constant             -> T       `literal`, a bool, an int or a float. It may be infinite, but is never NaN
    load       I, I, ... -> T       `ScoreMod.tensors[literal]` at one index for each dimension, converted to T. A
                                    negative index has the size added, and each is then clamped. Their types may differ
    cast       any       -> T       never to bool. A float is truncated, and gives any value if it does not fit
    add sub mul min max  N, N -> N  `min` and `max` may drop a NaN, where `where` has not put it back. A float `mul`
                                    whose `literal` is 1 decides an index, and is rounded before anything is added
    neg abs              N -> N
    div                  float, float -> float   exact to the last bit where `literal` is 1, since it decides an index
    quot                 I, I -> I  truncates as C does. The divisor is never 0
    shl shr              I, I -> I  `shr` keeps the sign. The count is from 0 to the width less one
    and or xor           bool, bool -> bool, or I, I -> I
    not                  bool -> bool
    lt le eq ne          N, N -> bool
    where                bool, T, T -> T   what it does not choose may be NaN
    exp exp2 log log2 sqrt rsqrt tanh sin cos erf floor
                         float -> float   a `literal` of 1 asks for all of float32's accuracy, as above

A kernel may evaluate it for hidden scores and past the end of a sequence, where it is safe but may give NaN. For a key
that is seen it may give -inf, which hides the key. Wherever a weight is 0 the derivatives may be NaN too: select, do
not multiply.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from attn.core import kinds
from attn.core.bound import Bound
from attn.core.records import replaceable

MAX_NODES = 1024  # with the derivatives
MAX_TENSORS = 16
MAX_NUMBERS = 64
MAX_DIMS = 6  # of a captured tensor

INDICES = ("b", "h", "i", "j")
INTEGERS = ("int32", "int64")
NUMERIC = (*INTEGERS, "float")
TYPES = ("bool", *NUMERIC)
COMPARISONS = ("lt", "le", "eq", "ne")
FUNCTIONS = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh", "sin", "cos", "erf", "floor")

# The operations whose operands all have the result's type: how many there are, and which types.
_UNIFORM: dict[str, tuple[int, tuple[str, ...]]] = {
    "score": (0, ("float",)),
    **dict.fromkeys(INDICES, (0, ("int32",))),
    "number": (0, NUMERIC),
    "constant": (0, TYPES),
    **dict.fromkeys(("add", "sub", "mul", "min", "max"), (2, NUMERIC)),
    **dict.fromkeys(("neg", "abs"), (1, NUMERIC)),
    "div": (2, ("float",)),
    **dict.fromkeys(("quot", "shl", "shr"), (2, INTEGERS)),
    **dict.fromkeys(("and", "or", "xor"), (2, ("bool", *INTEGERS))),
    "not": (1, ("bool",)),
    **dict.fromkeys(FUNCTIONS, (1, ("float",))),
}
OPERATIONS = (*_UNIFORM, *COMPARISONS, "load", "cast", "where")


class Node(NamedTuple):
    op: str
    type: str
    operands: tuple[int, ...] = ()
    literal: bool | int | float = 0


@dataclasses.dataclass(frozen=True)
class Expression:
    nodes: tuple[Node, ...]
    value: int  # the new score
    dscore: int  # its derivative by the score
    # For each load of a float that the value varies with: the load, and the derivative by what it read.
    dloads: tuple[tuple[int, int], ...] = ()
    # A function that no kernel can run has only its numbers for nodes. By this name `evaluate` finds it.
    beyond_kernels: str | None = None

    def __hash__(self) -> int:
        return hash(self.text)

    @functools.cached_property
    def text(self) -> str:
        """The form in which it crosses a torch op."""
        return json.dumps(
            [self.nodes, self.value, self.dscore, self.dloads, self.beyond_kernels], separators=(",", ":")
        )

    def needed_for(self, *results: int) -> list[int]:
        """The places of these nodes and of all that they are computed from, in order."""
        needed = set(results)
        for place in range(len(self.nodes) - 1, -1, -1):
            if place in needed:
                needed.update(self.nodes[place].operands)
        return sorted(needed)

    def varies_with(self, place: int) -> set[str]:
        """Which of "score", "b", "h", "i" and "j" a node is computed from."""
        return {self.nodes[each].op for each in self.needed_for(place)} & {"score", *INDICES}

    @functools.cached_property
    def number_types(self) -> list[str]:
        """Of each of `ScoreMod.numbers`. Each has one node, although no result may need it."""
        return [kind for _, kind in sorted((node.literal, node.type) for node in self.nodes if node.op == "number")]


@replaceable
class ScoreMod(NamedTuple):
    """A traced `score_mod`, with what it captured. In a Problem the tensors and numbers are bound."""

    expression: Expression
    tensors: tuple[Tensor, ...] = ()  # on the call's device, not empty, maybe 0-d; any strides, and any real dtype
    numbers: tuple[int | float, ...] = ()
    learned: int = 0  # bit n says that tensor n needs a gradient


def _classify(score_mod: ScoreMod) -> Hashable:
    expression, tensors, numbers, learned = score_mod
    return expression, tuple([kinds.tensor_class(each, each.ndim) for each in tensors]), len(numbers), learned


def _restore(found: Any, source: Bound) -> ScoreMod:
    expression, classes, count, learned = found
    tensors: Any = tuple(kinds.restore_tensor(each, source[1][slot]) for slot, each in enumerate(classes))
    numbers: Any = tuple(source[2][slot] for slot in range(count))
    return ScoreMod(expression, tensors, numbers, learned)


SCORE_MOD = kinds.Kind(_classify, _restore)


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Expression:
    """The text may come from a stored program, so nothing that is not in the table above gets past this."""
    try:
        rows, value, dscore, dloads, beyond = json.loads(text)
        nodes = tuple(Node(op, kind, tuple(operands), literal) for op, kind, operands, literal in rows)
        expression = Expression(nodes, value, dscore, tuple((load, by) for load, by in dloads), beyond)
        if _is_valid(expression):
            return expression
    except (TypeError, ValueError, RecursionError):
        pass
    raise ValueError(f"the op's score_expression is not one that attn has traced: {text[:80]!r}")


def _is_valid(expression: Expression) -> bool:
    nodes, dloads = expression.nodes, expression.dloads
    if expression.beyond_kernels is not None:
        only_numbers = all(node == ("number", node.type, (), slot) for slot, node in enumerate(nodes))
        return isinstance(expression.beyond_kernels, str) and only_numbers and not dloads
    if len(nodes) > MAX_NODES or not all(
        _is_place(each, at) for at, node in enumerate(nodes) for each in node.operands
    ):
        return False
    results = [expression.value, expression.dscore, *(place for pair in dloads for place in pair)]
    slots = [node.literal for node in nodes if node.op == "number"]
    return (
        all(_is_typed(node, [nodes[each].type for each in node.operands]) and _has_literal(node) for node in nodes)
        and all(_is_place(each, len(nodes)) and nodes[each].type == "float" for each in results)
        and all(nodes[load].op == "load" for load, _ in dloads)
        and sorted(slots) == list(range(len(slots)))
    )


def _is_place(place: Any, end: int) -> bool:
    return type(place) is int and 0 <= place < end


def _is_typed(node: Node, operands: list[str]) -> bool:
    if node.op in _UNIFORM:
        count, types = _UNIFORM[node.op]
        return node.type in types and operands == [node.type] * count
    if node.op in COMPARISONS:
        return node.type == "bool" and any(operands == [each, each] for each in NUMERIC)
    if node.op == "load":
        return node.type in TYPES and len(operands) <= MAX_DIMS and set(operands) <= set(INTEGERS)
    if node.op == "cast":
        return node.type in NUMERIC and len(operands) == 1
    return node.op == "where" and node.type in TYPES and operands == ["bool", node.type, node.type]


_IS_CONSTANT: dict[str, Callable[[Any], bool]] = {
    "bool": lambda value: type(value) is bool,
    "int32": lambda value: type(value) is int and abs(value) < 1 << 31,
    "int64": lambda value: type(value) is int and abs(value) < 1 << 63,
    "float": lambda value: type(value) is float and value == value,
}


def _has_literal(node: Node) -> bool:
    if node.op == "constant":
        return _IS_CONSTANT[node.type](node.literal)
    return _is_place(node.literal, {"number": MAX_NUMBERS, "load": MAX_TENSORS}.get(node.op, 2))
