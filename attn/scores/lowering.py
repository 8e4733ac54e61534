"""From the steps of a tape to an `Expression`, with its derivatives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from attn.core.mask import MAX_LENGTH
from attn.scores.derivative import derivative
from attn.scores.expression import COMPARISONS, FUNCTIONS, INDICES, INTEGERS, MAX_DIMS, MAX_NODES, Expression, Node
from attn.scores.operations import OPERATIONS, BeyondKernels, type_of
from attn.scores.tape import INPUTS, TapeStep
from attn.scores.terms import Program, Term, TooLarge, narrowed

_NARROW = (torch.uint8, torch.int8, torch.int16, torch.int32)
# Operations that rounding an operand to float32 changes by little more than that rounding.
_WELL_CONDITIONED = frozenset(
    "getitem embedding clone detach where masked_fill to type type_as float double half bfloat16 "  # noqa: SIM905
    "mul multiply truediv div divide neg abs square reciprocal sqrt rsqrt exp exp2 log log2 tanh sigmoid "
    "clamp clip min max minimum maximum relu".split()
)


class Unlowered(Exception):
    """Its arguments are the step at which a tape leaves what the kernels have, or None for its result, and how."""


class _Part(NamedTuple):
    """A captured tensor, with an index for some of its dimensions."""

    slot: int
    dtype: torch.dtype
    indices: tuple[Term | None, ...]


def lower(steps: Sequence[TapeStep], result: Any, number_types: Sequence[str], dtypes: Sequence[Any]) -> Expression:
    """`result` is noted as an argument is, and is converted if it is no float. `dtypes` are torch's, for each place."""
    program = Program()
    score = program.term("score", "float")
    values: list[Any] = [score, *[program.term(name, "int32", within=(0, 2 * MAX_LENGTH)) for name in INDICES]]

    def value_of(noted: Any) -> Any:
        if type(noted) is int:
            return values[noted]
        kind, *rest = noted
        if kind == "tensor":
            return _loaded(program, _Part(rest[0], rest[1], (None,) * rest[2]))
        if kind == "number":
            slot, own_type, positive = rest
            most = MAX_LENGTH if own_type == "int32" else (1 << 63) - 1
            return program.term("number", own_type, literal=slot, within=(1 if positive else -most - 1, most))
        if kind == "literal":
            return program.of(rest[0]) if isinstance(rest[0], int | float) else rest[0]
        return tuple(map(value_of, rest)) if kind == "tuple" else slice(*map(value_of, rest))

    too_wide = _first_in_float64(steps, dtypes)
    for place, (name, function, arguments, keywords) in enumerate(steps):
        if place == too_wide:  # only now, so that an earlier fault is named first
            raise Unlowered(place, " in float64, which")
        dtype = dtypes[INPUTS + place]
        try:
            operands, options = list(map(value_of, arguments)), {key: value_of(each) for key, each in keywords}
            value = _lowered(program, "Tensor.where" if function is torch.Tensor.where else name, operands, options)
        except (BeyondKernels, AttributeError, KeyError, TypeError) as error:  # torch will say if the use is wrong
            raise Unlowered(place, ", in a way that" if name in (*OPERATIONS, "getitem") else ", which") from error
        values.append(_wrapped(value, dtype) if isinstance(value, Term) and dtype in _NARROW else value)
    if not isinstance(value := value_of(result), Term):
        raise Unlowered(None, " in a way that")
    value = value.to("float")
    loads = [term for term in program.terms.values() if term.node.op == "load" and term.type == "float"]
    dloads = [(load, by_load) for load in loads if (by_load := derivative(value, load))]
    numbers = [program.term("number", kind, literal=slot) for slot, kind in enumerate(number_types)]
    return _finished(value, derivative(value, score) or program.of(0.0), dloads, numbers)


def _first_in_float64(steps: Sequence[TapeStep], dtypes: Sequence[Any]) -> int | None:
    """The first step that needs more precision than the scores have."""
    if dtypes[0] is torch.float64:
        return None
    from_score = {0}
    for place, step in enumerate(steps):
        _, _, arguments, keywords = step
        given = (*arguments, *[each for _, each in keywords])
        if scored := [each for each in given if type(each) is int and each in from_score]:
            from_score.add(INPUTS + place)
        if torch.float64 in [_dtype_of(each, dtypes) for each in given]:
            beside_score = torch.float32 in [dtypes[each] for each in scored]
            if _needs_float64(step, dtypes[INPUTS + place], beside_score):
                return place
    return None


def _dtype_of(noted: Any, dtypes: Sequence[Any]) -> Any:
    return dtypes[noted] if type(noted) is int else noted[2] if noted[0] == "tensor" else None


def _needs_float64(step: TapeStep, result: Any, beside_score: bool) -> bool:
    """With a float64 operand: a difference of timestamps needs it, but a term of the score does not."""
    name, _, _, keywords = step
    if name in ("add", "sub"):
        return not beside_score
    rounds = "rounding_mode" in dict(keywords)
    return rounds or name not in _WELL_CONDITIONED or not getattr(result, "is_floating_point", False)


def _wrapped(term: Term, dtype: torch.dtype) -> Term:
    """Torch's narrow integers overflow."""
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if term.type not in INTEGERS or low <= term.low <= term.high <= high:
        return term
    if dtype is torch.int32:
        return term.to("int32")
    return narrowed((term - low) & (high - low), 0, high - low).to("int32") + low


def _lowered(program: Program, name: str, operands: list[Any], options: dict[str, Any]) -> Term | _Part:
    if name == "getitem":
        return _loaded(program, _indexed(*operands))
    if name == "embedding" and _is_plain_lookup(**options):
        return _indexed(operands[1], operands[0])
    if any(isinstance(each, _Part) for each in (*operands, *options.values())):
        raise BeyondKernels
    return OPERATIONS[name](*operands, **options)


def _is_plain_lookup(padding_idx: Any = None, max_norm: Any = None, scale_grad_by_freq: Any = None, **_: Any) -> bool:
    return padding_idx is None and max_norm is None and not (scale_grad_by_freq and scale_grad_by_freq.node.literal)


def _indexed(part: _Part, index: Any) -> _Part:
    items = list(index) if type(index) is tuple else [index]
    free = part.indices.count(None)
    if Ellipsis in items:
        at = items.index(Ellipsis)
        items[at : at + 1] = [slice(None)] * (free - len(items) + 1)
    are_scalars = all(each.type in INTEGERS if isinstance(each, Term) else each == slice(None) for each in items)
    if not are_scalars or len(items) > free or len(part.indices) > MAX_DIMS:
        raise BeyondKernels
    given = iter([each if isinstance(each, Term) else None for each in items])
    return part._replace(indices=tuple(each or next(given, None) for each in part.indices))


def _loaded(program: Program, part: _Part) -> Term | _Part:
    indices = [each for each in part.indices if each is not None]
    if len(indices) < len(part.indices):
        return part
    kind = type_of(part.dtype)
    within = (torch.iinfo(part.dtype).min, torch.iinfo(part.dtype).max) if kind in INTEGERS else None
    return program.term("load", kind, *indices, literal=part.slot, within=within)


def _finished(value: Term, dscore: Term, dloads: list[tuple[Term, Term]], numbers: list[Term]) -> Expression:
    """Keeps only what the results need. Marks what must be exact, and multiplies by reciprocals elsewhere."""
    whole = Expression(tuple(value.program.terms), value.place, dscore.place)
    kept = whole.needed_for(*[each.place for each in (value, dscore, *numbers, *[by for _, by in dloads])])
    if len(kept) > MAX_NODES:
        raise TooLarge
    jumps = [place for place in kept if _jumps(whole, place)]
    exact = set(whole.needed_for(*jumps))
    nodes: dict[Node, int] = {}
    places: dict[int, int] = {}

    def add(node: Node) -> int:
        return nodes.setdefault(node, len(nodes))

    for place in kept:
        node = whole.nodes[place]
        node = node._replace(operands=tuple(places[each] for each in node.operands))
        if place in exact and node.type == "float" and node.op in ("mul", "div", *FUNCTIONS):
            node = node._replace(literal=1)
        elif node.op == "div" and whole.varies_with(whole.nodes[place].operands[1]) <= {"b", "h"}:
            one = add(Node("constant", "float", (), 1.0))
            node = Node("mul", "float", (node.operands[0], add(Node("div", "float", (one, node.operands[1])))))
        places[place] = add(node)
    if len(nodes) > MAX_NODES:
        raise TooLarge
    pairs = tuple((places[load.place], places[by.place]) for load, by in dloads)
    return Expression(tuple(nodes), places[value.place], places[dscore.place], pairs)


def _jumps(whole: Expression, place: int) -> bool:
    """Whether a rounding error in its operands can change it by a whole step. A score has such errors anyway."""
    node = whole.nodes[place]
    steps = node.op in ("floor", *COMPARISONS) or (node.op == "cast" and node.type in INTEGERS)
    return steps and "score" not in whole.varies_with(place)
