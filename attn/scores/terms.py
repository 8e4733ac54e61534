"""`Term`: a node of an expression that is being built, with Python's operators and torch's promotion of types."""

from typing import Any

from attn.scores.expression import COMPARISONS, MAX_NODES, Node

Range = tuple[int, int]
INT32: Range = (-(1 << 31) + 1, (1 << 31) - 1)
INT64: Range = (-(1 << 63), (1 << 63) - 1)
_WHOLE = {"bool": (0, 1), "int32": (-(1 << 31), INT32[1]), "int64": INT64, "float": INT64}


class TooLarge(Exception):
    pass


class Program:
    def __init__(self) -> None:
        self.terms: dict[Node, Term] = {}  # in order, and each only once

    def term(self, op: str, kind: str, *operands: "Term", literal: Any = 0, within: Range | None = None) -> "Term":
        node = Node(op, kind, tuple(each.place for each in operands), literal)
        if len(self.terms) > 16 * MAX_NODES:  # of which few would be dead
            raise TooLarge
        if node not in self.terms:
            self.terms[node] = Term(self, len(self.terms), node, within or _WHOLE[kind])
        return self.terms[node]

    def of(self, value: "Term | bool | int | float") -> "Term":
        if isinstance(value, Term):
            return value
        if isinstance(value, float):
            return self.term("constant", "float", literal=value)
        kind = "bool" if isinstance(value, bool) else _narrowest((value, value))
        return self.term("constant", kind, literal=value, within=(value, value))


class Term:
    """An integer knows its range, so that it takes 64 bits, as in torch, only where 32 might not do."""

    def __init__(self, program: Program, place: int, node: Node, within: Range) -> None:
        self.program, self.place, self.node, self.type = program, place, node, node.type
        self.low, self.high = within

    def to(self, kind: str) -> "Term":
        if kind == self.type:
            return self
        if kind == "bool":
            return combine("ne", self, 0)
        if self.node.op == "constant" and self.type != "float":
            value = float(self.node.literal) if kind == "float" else int(self.node.literal)
            return self.program.term("constant", kind, literal=value, within=(self.low, self.high))
        fits = _WHOLE[kind][0] <= self.low and self.high <= _WHOLE[kind][1]
        return self.program.term("cast", kind, self, within=(self.low, self.high) if fits else None)

    def apply(self, function: str) -> "Term":
        return self.program.term(function, "float", self.to("float"))

    def __neg__(self) -> "Term":
        return self.apply("neg") if self.type == "float" else 0 - self

    def __abs__(self) -> "Term":
        return self if self.low >= 0 else self.apply("abs") if self.type == "float" else combine("abs", self)

    def __invert__(self) -> "Term":
        return self.program.term("not", "bool", self) if self.type == "bool" else self ^ -1

    def __add__(self, other: Any) -> "Term":
        return combine("add", self, other)

    def __sub__(self, other: Any) -> "Term":
        return combine("sub", self, other)

    def __rsub__(self, other: Any) -> "Term":
        return combine("sub", other, self)

    def __mul__(self, other: Any) -> "Term":
        return combine("mul", self, other)

    def __truediv__(self, other: Any) -> "Term":
        return combine("div", self.to("float"), other)

    def __rtruediv__(self, other: Any) -> "Term":
        return combine("div", other, self.to("float"))

    def __and__(self, other: Any) -> "Term":
        return combine("and", self, other)

    def __or__(self, other: Any) -> "Term":
        return combine("or", self, other)

    def __xor__(self, other: Any) -> "Term":
        return combine("xor", self, other)

    def __lt__(self, other: Any) -> "Term":
        return combine("lt", self, other)

    def __le__(self, other: Any) -> "Term":
        return combine("le", self, other)

    def __gt__(self, other: Any) -> "Term":
        return combine("lt", other, self)

    def __ge__(self, other: Any) -> "Term":
        return combine("le", other, self)

    def equals(self, other: Any) -> "Term":
        return combine("eq", self, other)

    __radd__, __rmul__ = __add__, __mul__


_OF_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and", "and": "and", "or": "or", "xor": "xor"}
_BITWISE = ("and", "or", "xor", "shl", "shr")


def combine(op: str, *values: Any) -> Term:
    program = next(each.program for each in values if isinstance(each, Term))
    operands = [program.of(each) for each in values]
    types, within = {each.type for each in operands}, None
    if "float" in types:
        if op in _BITWISE:
            raise TypeError("it takes bools and integers, not floats")
        kind = "float"
    elif types == {"bool"} and op in _OF_BOOLS:
        return program.term(_OF_BOOLS[op], "bool", *operands)
    else:
        within = (0, 1) if op in COMPARISONS else _range_of(op, *operands)
        kind = _narrowest(within, *[(each.low, each.high) for each in operands])
        within = within if INT64[0] <= within[0] and within[1] <= INT64[1] else INT64
    operands = [each.to(kind) for each in operands]
    if op == "mul" and (ones := [each.node.op == "constant" and each.node.literal == 1 for each in operands]).count(
        True
    ):
        return operands[ones[0]]
    return (
        program.term(op, "bool", *operands) if op in COMPARISONS else program.term(op, kind, *operands, within=within)
    )


def where(condition: Term, chosen: Any, otherwise: Any) -> Term:
    program = condition.program
    options = [program.of(chosen), program.of(otherwise)]
    within = min(each.low for each in options), max(each.high for each in options)
    types = {each.type for each in options}
    kind = "float" if "float" in types else "bool" if types == {"bool"} else _narrowest(within)
    return program.term("where", kind, condition.to("bool"), *[each.to(kind) for each in options], within=within)


def narrowed(term: Term, low: int, high: int) -> Term:
    """For a range that the steps which led to `term` hide."""
    term.low, term.high = max(term.low, low), min(term.high, high)
    return term


def _narrowest(*ranges: Range) -> str:
    return "int32" if all(INT32[0] <= low and high <= INT32[1] for low, high in ranges) else "int64"


def _range_of(op: str, first: Term, second: Term | None = None) -> Range:
    largest = max(-first.low, first.high)
    if second is None:
        return 0, largest
    if op in ("add", "sub", "mul", "min", "max", "shl"):
        function = _MONOTONIC[op]
        ends = [function(a, b) for a in (first.low, first.high) for b in (second.low, second.high)]
        return min(ends), max(ends)
    signed = first.low < 0 or second.low < 0
    if op not in ("quot", "shr"):
        largest = (1 << max(largest, -second.low, second.high).bit_length()) - 1
    # A count past 31 needs 64 bits.
    return -largest - 1 if signed else 0, max(largest, 1 << 32) if op == "shr" and second.high > 31 else largest


_MONOTONIC: dict[str, Any] = {
    "add": int.__add__,
    "sub": int.__sub__,
    "mul": int.__mul__,
    "min": min,
    "max": max,
    "shl": lambda value, count: (value << count) or (1 << count) * (count > 30),
}
