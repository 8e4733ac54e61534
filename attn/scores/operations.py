"""Torch's pointwise operations, by name, in the primitives of an expression.

Each is written so that its derivative is torch's, also at a tie or a kink, where a table that starts at zero sits.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from attn.scores.expression import FUNCTIONS
from attn.scores.terms import Term, combine, narrowed, where


class BeyondKernels(Exception):
    """A use of an operation that torch may have, but no kernel does."""


def _are_floats(*terms: Term | None) -> bool:
    return any(each is not None and each.type == "float" for each in terms)


def _extreme(op: str, input: Term, other: Term) -> Term:
    if not _are_floats(input, other):
        return combine(op, input, other)
    lower, higher = (input, other) if op == "min" else (other, input)
    return where(lower < higher, input, where(higher < lower, other, 0.5 * input + 0.5 * other))


def _clamp(input: Term, min: Any = None, max: Any = None) -> Term:
    for op, bound in (("max", min), ("min", max)):
        if bound is not None and _are_floats(input, bound := input.program.of(bound)):
            input = where(input < bound if op == "max" else input > bound, bound, input)
        elif bound is not None:
            input = combine(op, input, bound)
    return input


def _relu(input: Term) -> Term:
    return where(input <= 0, 0, input) if _are_floats(input) else combine("max", input, 0)


def _floor(input: Term) -> Term:
    return input.apply("floor") if _are_floats(input) else input


def _trunc(input: Term) -> Term:
    return where(input < 0, -_floor(-input), _floor(input))


def _round(input: Term) -> Term:
    """Halves go to the even side."""
    if not _are_floats(input):
        return input
    below = _floor(input)
    is_odd = below > 2 * _floor(0.5 * below)
    return below + ((input - below > 0.5) | ((input - below).equals(0.5) & is_odd))


def _div(input: Term, other: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode is None:
        return input / other
    if _are_floats(input, other):
        return {"floor": _floor, "trunc": _trunc}[rounding_mode](input / other)
    other = other if other.low > 0 else where(other.equals(0), 1, other)
    quotient = combine("quot", input, other)
    if rounding_mode == "trunc" or (input.low >= 0 and other.low >= 0):
        return quotient
    rest = _rest(input, other, quotient)
    return quotient - ((rest < 0) if other.low > 0 else (~rest.equals(0) & ((rest < 0) ^ (other < 0))))


def _rest(input: Term, other: Term, quotient: Term) -> Term:
    """The product is no larger than `input`, so it needs no wider a type."""
    program, kind, most = input.program, quotient.type, max(-other.low, other.high)
    product = program.term("mul", kind, quotient, other.to(kind))
    return narrowed(program.term("sub", kind, input.to(kind), product), -most if input.low < 0 else 0, most)


def _fmod(input: Term, other: Term) -> Term:
    quotient = _div(input, other, "trunc")
    if _are_floats(quotient):
        return input - quotient * other
    return _rest(input, other if other.low > 0 else where(other.equals(0), 1, other), quotient)


def _remainder(input: Term, other: Term) -> Term:
    if _are_floats(input, other):
        return input - _div(input, other, "floor") * other
    rest = _fmod(input, other)
    if rest.low >= 0 and other.low >= 0:
        return rest
    return where((rest < 0) if other.low > 0 else (~rest.equals(0) & ((rest < 0) ^ (other < 0))), rest + other, rest)


def _shift(op: str, input: Term, other: Term) -> Term:
    if _are_floats(input, other):
        raise TypeError("it takes integers, not floats")
    if other.low >= 0 and other.high <= 63:
        return combine(op, input, other)
    shifted = combine(op, input, _clamp(other, 0, 63))
    return where((other >= 0) & (other <= 63), shifted, where(input < 0, -1, 0) if op == "shr" else 0)


def _pow(input: Term, exponent: Term) -> Term:
    floats = _are_floats(input, exponent)
    base = input.to("float") if floats else input
    if exponent.node.op == "constant" and (floats or exponent.node.literal >= 0):
        power = exponent.node.literal
        if abs(power) == 0.5:
            return base.apply("sqrt" if power > 0 else "rsqrt")
        product = functools.reduce(operator.mul, [base] * abs(int(power)), base.program.of(1.0 if floats else 1))
        return product if power >= 0 else 1 / product
    if not floats:
        if input.node.op == "constant" and input.node.literal == 2:
            return _shift("shl", input.program.of(1), exponent)
        raise BeyondKernels
    size = (exponent * (base if input.low > 0 else abs(base)).apply("log2")).apply("exp2")
    if input.low > 0:
        return size
    is_odd = exponent > 2 * _floor(0.5 * exponent)
    of_negative = where(_floor(exponent) < exponent, base.apply("log"), where(is_odd, -size, size))  # NaN, if not whole
    of_zero = where(exponent.equals(1), base, where(exponent > 0, 0, where(exponent < 0, math.inf, 1)))
    return where(base.equals(0), of_zero, where(base < 0, of_negative, size))


def _sigmoid(input: Term) -> Term:
    small = where(input < 0, input, -input).apply("exp")  # which cannot overflow, nor make the derivative NaN
    return where(input < 0, small, 1) / (1 + small)


def _softplus(input: Term, beta: Any = 1, threshold: Any = 20) -> Term:
    return where(input * beta > threshold, input, (1 + (input * beta).apply("exp")).apply("log") / beta)


def _gelu(input: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        return 0.5 * input * (1 + (math.sqrt(2 / math.pi) * input * (1 + 0.044715 * input * input)).apply("tanh"))
    return 0.5 * input * (1 + (math.sqrt(0.5) * input).apply("erf"))


def _elu(input: Term, alpha: Any = 1) -> Term:
    return where(input > 0, input, alpha * (input.apply("exp") - 1))


def _hardtanh(input: Term, min_val: Any = -1, max_val: Any = 1) -> Term:
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


def converted(input: Term, *targets: Any, dtype: Any = None, **_: Any) -> Term:
    """Floats of every width are computed as the scores are. A device among `targets` changes nothing."""
    target = next((each for each in (*targets, dtype) if isinstance(each, torch.dtype | Term)), None)
    if target is None:
        return input
    kind = target.type if isinstance(target, Term) else type_of(target)
    if isinstance(target, Term) or target is torch.int64:  # an integer that is known to be small stays so
        kind = "int64" if kind == "int32" else kind
        return input.to("int32" if kind == "int64" and input.type in ("bool", "int32") else kind)
    if kind == "int32" and target is not torch.int32 and input.type != "bool":
        raise BeyondKernels
    return input.to(kind)


def type_of(dtype: torch.dtype) -> str:
    if dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return "float"
    if dtype in (torch.uint8, torch.int8, torch.int16, torch.int32):
        return "int32"
    if dtype in (torch.bool, torch.int64):
        return str(dtype).removeprefix("torch.")
    raise BeyondKernels


def _filled(input: Term, fill_value: Any, dtype: Any = None, **_: Any) -> Term:
    return converted(input.program.of(fill_value), dtype or input)


def _new(input: Term, size: tuple[Any, ...], fill_value: Any, **options: Any) -> Term:
    if size != ():
        raise BeyondKernels
    return _filled(input, fill_value, **options)


def _scaled(other: Term, alpha: Term | None) -> Term:
    return other if alpha is None else other * alpha


_BY_NAMES: dict[str, Callable[..., Term]] = {
    **{name: lambda input, name=name: input.apply(name) for name in FUNCTIONS},  # type: ignore[misc]
    "add": lambda input, other, alpha=None: input + _scaled(other, alpha),
    "sub subtract": lambda input, other, alpha=None: input - _scaled(other, alpha),
    "rsub": lambda input, other, alpha=None: other - _scaled(input, alpha),
    "mul multiply": lambda input, other: input * other,
    "div divide truediv true_divide": _div,
    "floordiv floor_divide": lambda input, other: _div(input, other, "floor"),
    "mod remainder": _remainder,
    "fmod": _fmod,
    "pow": _pow,
    "neg negative": operator.neg,
    "abs absolute": abs,
    "square": lambda input: input * input,
    "reciprocal": lambda input: 1 / input,
    "sign sgn": lambda input: converted((input > 0).to("int32") - (input < 0), input),
    "addcmul": lambda input, tensor1, tensor2, value=1: input + value * tensor1 * tensor2,
    "lerp": lambda input, end, weight: input + weight * (end - input),
    "min minimum": functools.partial(_extreme, "min"),
    "max maximum": functools.partial(_extreme, "max"),
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "floor": _floor,
    "ceil": lambda input: -_floor(-input),
    "trunc fix": _trunc,
    "round": _round,
    "frac": lambda input: input - _trunc(input),
    "lt less": operator.lt,
    "le less_equal": operator.le,
    "gt greater": operator.gt,
    "ge greater_equal": operator.ge,
    "eq": Term.equals,
    "ne not_equal": lambda input, other: combine("ne", input, other),
    "isnan": lambda input: combine("ne", input, input),
    "isinf": lambda input: abs(input).equals(math.inf),
    "isfinite": lambda input: abs(input) < math.inf,
    "and bitwise_and": operator.and_,
    "or bitwise_or": operator.or_,
    "xor bitwise_xor": operator.xor,
    "invert bitwise_not": operator.invert,
    "lshift bitwise_left_shift": functools.partial(_shift, "shl"),
    "rshift bitwise_right_shift": functools.partial(_shift, "shr"),
    "logical_and": lambda input, other: input.to("bool") & other.to("bool"),
    "logical_or": lambda input, other: input.to("bool") | other.to("bool"),
    "logical_xor": lambda input, other: input.to("bool") ^ other.to("bool"),
    "logical_not": lambda input: ~input.to("bool"),
    "where": lambda condition, input, other: where(condition, input, other),
    "Tensor.where": lambda input, condition, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, converted(value, input), input),
    "log1p": lambda input: (1 + input.to("float")).apply("log"),
    "log10": lambda input: input.apply("log") / math.log(10),
    "expm1": lambda input: input.apply("exp") - 1,
    "tan": lambda input: input.apply("sin") / input.apply("cos"),
    "sinh": lambda input: 0.5 * (input.apply("exp") - (-input).apply("exp")),
    "cosh": lambda input: 0.5 * (input.apply("exp") + (-input).apply("exp")),
    "erfc": lambda input: 1 - input.apply("erf"),
    "sigmoid special_expit": _sigmoid,
    "log_sigmoid": lambda input: -_softplus(-input, threshold=40),
    "softplus": _softplus,
    "softsign": lambda input: input / (1 + abs(input)),
    "relu": _relu,
    "relu6": lambda input: _hardtanh(input, 0, 6),
    "leaky_relu": lambda input, negative_slope=0.01: where(input > 0, input, negative_slope * input),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda input: _hardtanh(input + 3, 0, 6) / 6,
    "hardswish": lambda input: input * _hardtanh(input + 3, 0, 6) / 6,
    "elu": _elu,
    "selu": lambda input: 1.0507009873554805 * _elu(input, 1.6732632423543772),
    "gelu": _gelu,
    "silu": lambda input: input * _sigmoid(input),
    "mish": lambda input: input * _softplus(input).apply("tanh"),
    "to type type_as": converted,
    "float double half bfloat16": lambda input: input.to("float"),
    "long": lambda input: converted(input, torch.int64),
    "int": lambda input: input.to("int32"),
    "bool": lambda input: input.to("bool"),
    "pos positive clone contiguous squeeze": lambda input: input,
    # A cast from float to float has no derivative.
    "detach": lambda input: input.program.term("cast", "float", input) if _are_floats(input) else input,
    "full_like": _filled,
    "zeros_like": functools.partial(_filled, fill_value=0),
    "ones_like": functools.partial(_filled, fill_value=1),
    "new_full": _new,
    "new_zeros": functools.partial(_new, fill_value=0),
    "new_ones": functools.partial(_new, fill_value=1),
}
OPERATIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
