"""Prints an `Expression` as CUDA C++, over the parts in `csrc/common/score_mod.cuh`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn.scores.expression import FUNCTIONS, Expression, Node, ScoreMod

_TYPES = {"bool": "bool", "int32": "int", "int64": "i64", "float": "float"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "quot": "/", "shl": "<<", "shr": ">>", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FORMS = {op: f"{{}} {symbol} {{}}" for op, symbol in _INFIX.items()}
_FORMS |= {"min": "min({}, {})", "max": "max({}, {})", "abs": "abs({})", "neg": "-{}", "not": "!{}", "cast": "{}"}
_FORMS |= {"where": "{} ? {} : {}", "div": "{} / {}", **{name: f"{name}f({{}})" for name in FUNCTIONS}}
_QUICK_FORMS = {
    "div": "{} * ptx::reciprocal({})",
    "exp": "ptx::exp2({} * LOG2_E)",
    "exp2": "ptx::exp2({})",
    "log": "__logf({})",
    "log2": "__log2f({})",
    "sqrt": "ptx::sqrt({})",
    "rsqrt": "ptx::rsqrt({})",
    "tanh": "hyperbolic_tangent({})",
    "sin": "__sinf(within_a_turn({}))",
    "cos": "__cosf(within_a_turn({}))",
}
_C_TYPES = {torch.bool: "unsigned char", torch.uint8: "unsigned char", torch.int8: "signed char", torch.int16: "short"}
_C_TYPES |= {torch.int32: "int", torch.int64: "i64", torch.float32: "float", torch.float64: "double"}
READS = {dtype: f"__ldg((const {name}*)({{}}))" for dtype, name in _C_TYPES.items()}
READS |= {torch.float16: "ptx::element<FLOAT16>({})", torch.bfloat16: "ptx::element<BFLOAT16>({})"}


class Printed(NamedTuple):
    """With what the kernel around it must know."""

    text: str
    tensors: int = 0
    numbers: int = 0
    learned_loads: int = 0
    unit_slope: bool = True  # as when it only adds to the score


def printed(score_mod: ScoreMod | None) -> Printed:
    if score_mod is None:
        return Printed(_function([], "score", "1.f", [], []))
    expression, tensors, numbers, learned = score_mod
    nodes = expression.nodes
    dloads = [(load, by) for load, by in expression.dloads if learned >> int(nodes[load].literal) & 1]
    needed = expression.needed_for(expression.value, expression.dscore, *(place for pair in dloads for place in pair))
    lines = [line for place in needed for line in _statements(expression, place, tensors)]
    slopes = [f"{{{_element(load, nodes[load])}, v{by}}}" for load, by in dloads]
    slots = [int(nodes[load].literal) for load, _ in dloads]
    text = _function(lines, f"v{expression.value}", f"v{expression.dscore}", slopes, slots)
    unit_slope = nodes[expression.dscore] == Node("constant", "float", literal=1.0)
    return Printed(text, len(tensors), len(numbers), len(dloads), unit_slope)


def _function(lines: Sequence[str], value: str, slope: str, load_slopes: Sequence[str], slots: Sequence[int]) -> str:
    body = "".join(f"  {line}\n" for line in [*lines, f"return {{{value}, {slope}, {{{', '.join(load_slopes)}}}}};"])
    tensor = "".join(f"load == {load} ? {slot} : " for load, slot in enumerate(slots))
    return (
        f"DEV Modified modify(const ScoreMod& m, float score, int b, int h, int i, int j) {{\n{body}}}\n"
        f"DEV float* gradient_of(const ScoreMod& m, int load) {{ return m.tensors[{tensor}0].gradient; }}\n"
    )


def _statements(expression: Expression, place: int, tensors: Sequence[Tensor]) -> list[str]:
    node = expression.nodes[place]
    operands, lines = [f"v{each}" for each in node.operands], []
    if node.op == "load":
        captured, tensor = f"m.tensors[{node.literal}]", tensors[int(node.literal)]
        terms = [f"{captured}.data"]
        for dim, (index, stride) in enumerate(zip(operands, tensor.stride(), strict=True)):
            lines.append(f"const int v{place}_{dim} = {captured}.index({dim}, {index});")
            step = f"{tensor.itemsize}ll" if stride == 1 else f"{captured}.strides[{dim}]"
            terms.append(f"v{place}_{dim} * {step}")
        value = READS[tensor.dtype].format(" + ".join(terms))
    elif node.op == "number":
        value = f"m.{'floats' if node.type == 'float' else 'integers'}[{node.literal}]"
    elif node.op == "constant":
        value = _constant(node)
    elif not operands:
        value = node.op
    else:
        value = _form(node).format(*operands)
    return [*lines, f"const {_TYPES[node.type]} v{place} = {value};"]


def _form(node: Node) -> str:
    if node.op == "mul" and node.literal:  # a multiply-add rounds once where torch rounds twice
        return "__fmul_rn({}, {})"
    return _FORMS[node.op] if node.literal else _QUICK_FORMS.get(node.op, _FORMS[node.op])


def _constant(node: Node) -> str:
    if node.type != "float":
        return f"{int(node.literal)}ll"
    return float(node.literal).hex() if math.isfinite(node.literal) else "INF" if node.literal > 0 else "-INF"


def _element(place: int, load: Node) -> str:
    """Its number in a contiguous tensor."""
    number = "0"
    for dim in range(len(load.operands)):
        number = f"({number}) * m.tensors[{load.literal}].sizes[{dim}] + v{place}_{dim}"
    return number
