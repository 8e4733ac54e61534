"""Prints an `Expression` as Triton functions, which `attn.backends.triton.common.score_mod` compiles and calls.

Each takes the score, the four indices and `captured`, a flat tuple whose order `TritonSource.captured` gives.
"""

from typing import Literal, NamedTuple

from attn.scores.expression import INDICES, Expression, Node

_TYPES = {"bool": "tl.int1", "int32": "tl.int32", "int64": "tl.int64", "float": "tl.float32"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quot": "//", "shl": "<<", "shr": ">>"}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_TEMPLATES = {
    **{op: op for op in ("score", *INDICES)},
    **{op: f"{{}} {symbol} {{}}" for op, symbol in _INFIX.items()},
    **{op: f"tl.{op}({{}})" for op in ("abs", "exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "erf")},
    "floor": "tl.floor({})",
    "min": "tl.minimum({}, {})",
    "max": "tl.maximum({}, {})",
    "neg": "-{}",
    "not": "{} == 0",
    "where": "tl.where({}, {}, {})",
    "tanh": "tanh({})",
}
_ROUNDED = {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})", "rsqrt": "tl.div_rn(1.0, tl.sqrt_rn({}))"}

# An integer's upper or lower 32 bits, a float, a tensor, or the size or stride of one of its dimensions.
Part = Literal["high", "low", "float", "tensor", "size", "stride"]


class Captured(NamedTuple):
    what: Part
    slot: int
    dim: int = 0


class TritonSource(NamedTuple):
    """`value` and `slope` give the new score and its derivative. `learn` adds to the tensors' gradients."""

    source: str
    captured: tuple[Captured, ...]


def printed(expression: Expression, learned: tuple[int, ...], unit_strides: frozenset[tuple[int, int]]) -> TritonSource:
    """`learned` has the slots whose gradients `learn` is given. `unit_strides` has each (slot, dim) of stride 1."""
    printer = _Printer(expression, unit_strides)
    loads = [(load, by) for load, by in expression.dloads if expression.nodes[load].literal in learned]
    additions = [
        f"add_at(dcaptured[{learned.index(int(node.literal))}], {printer.contiguous_offset(node)}, dscores, x{by})"
        for node, by in ((expression.nodes[load], by) for load, by in loads)
    ]
    addressed = [place for load, by in loads for place in (by, *expression.nodes[load].operands)]
    functions = [
        printer.function("value", "", [expression.value], [f"return x{expression.value}"]),
        printer.function("slope", "", [expression.dscore], [f"return x{expression.dscore}"]),
        printer.function("learn", ", dscores, dcaptured", addressed, [*additions, "return"]),
    ]
    return TritonSource("\n\n".join(functions), tuple(printer.places))


class _Printer:
    def __init__(self, expression: Expression, unit_strides: frozenset[tuple[int, int]]) -> None:
        self._expression, self._unit_strides = expression, unit_strides
        self.places: dict[Captured, int] = {}

    def function(self, name: str, parameters: str, results: list[int], ending: list[str]) -> str:
        nodes = self._expression.nodes
        steps = [f"x{place} = {self._value(nodes[place])}" for place in self._expression.needed_for(*results)]
        return "\n    ".join([f"def {name}(score, b, h, i, j, captured{parameters}):", *steps, *ending]) + "\n"

    def contiguous_offset(self, load: Node) -> str:
        offset = "tl.full([], 0, tl.int64)"
        for dim, index in enumerate(self._indices(load)):
            offset = f"({offset} * reveal({self._captured('size', load, dim)}) + {index})"
        return offset

    def _value(self, node: Node) -> str:
        operands, dtype = [f"x{place}" for place in node.operands], _TYPES[node.type]
        match node.op, node.type:
            case "constant", "float":
                return f"tl.full([], float('{float(node.literal)!r}'), {dtype})"
            case "constant", _:
                return f"tl.full([], {int(node.literal)}, {dtype})"
            case "number", "float":
                return f"tl.full([], {self._captured('float', node)}, {dtype})"
            case "number", "int32":
                return f"reveal({self._captured('low', node)})"
            case "number", _:
                return (
                    f"(reveal_wide({self._captured('high', node)}) << 32) + reveal_wide({self._captured('low', node)})"
                )
            case "load", _:
                terms = [self._stepped(node, dim, index) for dim, index in enumerate(self._indices(node))]
                loaded = f"tl.load({' + '.join([self._captured('tensor', node), *terms])})"
                return f"widen({loaded})" if node.type == "float" else f"{loaded}.to({dtype})"
            case "cast", _:
                return f"{operands[0]}.to({dtype})"
        return (_ROUNDED if node.literal and node.op in _ROUNDED else _TEMPLATES)[node.op].format(*operands)

    def _indices(self, load: Node) -> list[str]:
        return [f"in_range(x{place}, {self._captured('size', load, dim)})" for dim, place in enumerate(load.operands)]

    def _stepped(self, load: Node, dim: int, index: str) -> str:
        if (load.literal, dim) in self._unit_strides:
            return index
        return f"{index} * reveal_wide({self._captured('stride', load, dim)})"

    def _captured(self, what: Part, node: Node, dim: int = 0) -> str:
        return f"captured[{self.places.setdefault(Captured(what, int(node.literal), dim), len(self.places))}]"
