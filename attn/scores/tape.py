"""Records what a function does to scalars. It runs at every call, so that no trace is ever stale, and must be quick.

The steps hold no tensor and no number, only their places and kinds. So they are the key under which the slow work,
`attn.scores.lowering`, is kept.
"""

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from attn.core.mask import MAX_LENGTH
from attn.core.torch_private import example_of, unwatched
from attn.scores.errors import FunctionError, is_applying_function, located, users_line
from attn.scores.vectorize import take

MAX_STEPS = 256
INPUTS = 5  # the first places are the score, b, h, i and j
SMALL_POWERS = frozenset((-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4))  # written into the program, since products are far quicker

_BY_POSITIVE = frozenset(("floordiv", "floor_divide", "mod", "remainder", "fmod", "div", "pow"))
_CONVERSIONS = frozenset(("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "pos"))


class TapeStep(NamedTuple):
    """An argument is a place on the tape, or a tuple that starts with its kind: see `Tape.noted`."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


class Tape:
    def __init__(self, role: str, device: torch.device, dtype: torch.dtype) -> None:
        self.role, self.device, self.dtype = role, device, dtype  # the argument's name, and the scores' own
        self.has_gradients = torch.is_grad_enabled()
        self.steps: list[Any] = []  # plain tuples, equal to TapeSteps
        self.lines: list[tuple[str, int]] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.number_types: list[str] = []

    def inputs(self) -> tuple["Scalar", ...]:
        return tuple([Scalar(self, place) for place in range(INPUTS)])

    def record(self, name: str, function: Any, arguments: Sequence[Any], keywords: Any = None) -> "Scalar":
        result = self._append(name, function, arguments, keywords)
        # A conversion to the same dtype returns the tensor itself, gradient and all.
        if not self.stops_gradients() or (name in _CONVERSIONS and arguments[0].dtype is result.dtype):
            return result
        return self._append("detach", _detached, (result,))

    def stops_gradients(self) -> bool:
        """Whether the function has entered a `torch.no_grad()` of its own."""
        return self.has_gradients and not torch.is_grad_enabled()

    def _append(self, name: str, function: Any, arguments: Sequence[Any], keywords: Any = None) -> "Scalar":
        if len(self.steps) == MAX_STEPS:
            self.refuse(f"has more than {MAX_STEPS} operations, the most that it may")
        noted = tuple([self.noted(each, name) for each in arguments])
        named = tuple([(key, self.noted(each, name)) for key, each in keywords.items()]) if keywords else ()
        self.steps.append((name, function, noted, named))
        self.lines.append(users_line())
        return Scalar(self, INPUTS + len(self.steps) - 1)

    def noted(self, value: Any, name: str) -> Any:
        if type(value) is Scalar:
            return value.place if value.tape is self else self.refuse("uses a value that it kept from an earlier call")
        if type(value) is int or type(value) is float:
            return self._number(value, name)
        if isinstance(value, Tensor):
            slot = next((slot for slot, each in enumerate(self.tensors) if each is value), len(self.tensors))
            self.tensors[slot : slot + 1] = [value]
            return "tensor", slot, value.dtype, value.ndim
        if isinstance(value, tuple | list):
            return "tuple", *[self.noted(each, name) for each in value]
        if isinstance(value, slice):
            return "slice", *[self.noted(each, name) for each in (value.start, value.stop, value.step)]
        if isinstance(value, bool | str | torch.dtype | torch.device | None) or value is Ellipsis:
            return "literal", value, type(value)
        return self._number(value, name)

    def _number(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.SymInt):  # a symbolic size: comparing it would tie a graph to its value
            kind, known = "int64", False
        else:
            value = value if type(value) in (int, float) else self._plain(value, name)
            kind = "float" if type(value) is float else "int32" if abs(value) < MAX_LENGTH else "int64"
            known = name in _BY_POSITIVE
            if kind == "int64" and not -(1 << 63) <= value < 1 << 63:
                self.refuse(f"gives `{name}` the number {value}, which does not fit 64 bits")
        if (known and name == "pow" and value in SMALL_POWERS) or (kind == "int32" and name.endswith("shift")):
            return "literal", value, type(value)
        if known and value == 0 and kind != "float" and name != "div":
            self.refuse(f"divides by zero in `{name}`")
        self.numbers.append(value)
        self.number_types.append(kind)
        return "number", len(self.numbers) - 1, kind, known and value > 0

    def _plain(self, value: Any, name: str) -> int | float:
        if not isinstance(value, (torch.SymFloat, numbers.Real)):
            self.refuse(f"gives `{name}` a {type(value).__name__}, where it needs a tensor or a number")
        return int(value) if isinstance(value, numbers.Integral) else float(value)

    def refuse(self, fault: str, step: int | None = None) -> NoReturn:
        raise FunctionError(self.located(fault, step))

    def located(self, fault: str, step: int | None = None) -> str:
        return located(f"{self.role} {fault}", users_line() if step is None else self.lines[step])

    def example(self, noted: Any) -> Any:
        """Ones, with the shape and dtype of a value. Raises if torch refuses one of the steps that lead to it."""
        if type(noted) is int and noted < INPUTS:
            return _example((), noted, self.dtype, (), ())
        steps = tuple(self.steps[: noted - INPUTS + 1] if type(noted) is int else self.steps)
        tensors = tuple([(tuple(map(example_of, each.shape)), each.dtype) for each in self.tensors])
        try:
            return _example(steps, noted, self.dtype, tensors, tuple(map(example_of, self.numbers)))
        except _Refused as refused:
            step, error = refused.args
        self.refuse(f"fails in `{steps[step][0]}`: {error}", step)


def _detached(value: Any) -> Any:
    if isinstance(value, tuple):  # as `max` and `unbind` give
        return type(value)([each.detach() for each in value])
    return value.detach()


class _Refused(Exception):
    """Its arguments are a step and torch's error."""


@functools.lru_cache(maxsize=256)
def _example(steps: Any, noted: Any, dtype: torch.dtype, tensors: Any, plain: Any) -> Any:
    def ones(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.ones((), dtype=dtype, device="cpu").expand(shape)

    def checked(step: int, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            value = function(*arguments, **keywords)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise _Refused(step, error) from None
        return ones(value.shape, value.dtype) if isinstance(value, Tensor) else value

    with unwatched():
        inputs = [ones((), dtype), *[ones((), torch.int64)] * (INPUTS - 1)]
        steps = [(name, functools.partial(checked, at, call), *rest) for at, (name, call, *rest) in enumerate(steps)]
        return replay(steps, noted, inputs, [ones(*each) for each in tensors], plain)


def replay(steps: Sequence[Any], result: Any, inputs: Sequence[Any], tensors: Sequence[Any], plain: Any) -> Any:
    """The value that is noted as `result`, by torch's own operations."""
    values = list(inputs)
    sources = values, tensors, plain
    for _, function, arguments, keywords in steps:
        options = {key: _found(each, *sources) for key, each in keywords}
        values.append(function(*[_found(each, *sources) for each in arguments], **options))
    return _found(result, *sources)


def _found(noted: Any, values: list[Any], tensors: Sequence[Any], plain: Sequence[Any]) -> Any:
    if type(noted) is int:
        return values[noted]
    kind, *rest = noted
    if kind in ("tuple", "slice"):
        items = tuple([_found(each, values, tensors, plain) for each in rest])
        return items if kind == "tuple" else slice(*items)
    if kind == "literal":
        return values[0].device if rest[1] is torch.device else rest[0]
    return (tensors if kind == "tensor" else plain)[rest[0]]


class Scalar:
    """Stands for a 0-d tensor, or for what a function takes out of a captured one."""

    __slots__ = ("place", "tape")
    __array_ufunc__ = None  # NumPy's numbers then leave their operators to us
    __hash__ = object.__hash__

    def __init__(self, tape: Tape, place: int) -> None:
        self.tape, self.place = tape, place

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tape = func.__name__, tape_in((args, tuple(kwargs.values())) if kwargs else args)
        if name == "__getitem__":
            return tape.record("getitem", take, args)
        in_place = name[-1] == "_" if name[0] != "_" else name[2] == "i" and name[3:-2] in _OPERATORS
        if in_place or name == "__setitem__" or (kwargs and kwargs.get("out") is not None):
            tape.refuse(f"changes a tensor in place with `{name}`")
        if name[:3] == "__r" and name[3:-2] in _OPERATORS:
            return tape.record(name[3:-2], _OPERATORS[name[3:-2]], args[::-1])
        options = kwargs and {key: value for key, value in kwargs.items() if key != "inplace"}
        result = tape.record(name.strip("_"), func, args, options)
        return args[0]._become(result) if kwargs and kwargs.get("inplace") else result

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size", "dim", "numel", "is_floating_point"):
            return getattr(self.tape.example(self.place), name)
        if name in ("item", "tolist", "numpy"):
            self.tape.refuse(f"asks for a value with `{name}()`, but it is traced for all scores at once")
        if name[0] == "_" or not hasattr(Tensor, name):
            raise AttributeError(f"a value inside {self.tape.role} has no attribute {name!r}")
        if name in ("values", "indices") or not callable(getattr(Tensor, name)):  # the first two as `max` gives them
            return self.tape.record(name, getattr, (self, name))
        return functools.partial(self._call, name)

    def _call(self, name: str, /, *arguments: Any, **keywords: Any) -> "Scalar":
        pure = name[:-1] if name[-1] == "_" and hasattr(Tensor, name[:-1]) else name
        result = self.tape.record(pure, getattr(Tensor, pure), (self, *arguments), keywords)
        return self._become(result) if name[-1] == "_" else result

    def _become(self, result: "Scalar") -> "Scalar":
        """An operation in place, which every name for this value sees."""
        if self.tape.stops_gradients() and self.is_floating_point():
            self.tape.refuse("changes a value in place under `torch.no_grad()`: use `detach`")
        self.place = result.place
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Torch tells an `autograd.Function`'s arguments nothing, but asks whether they are tensors."""
        if self.tape.has_gradients and is_applying_function() and self.is_floating_point():
            self.tape.refuse("applies an `autograd.Function`, whose backward it cannot run: use `detach`")
        return Scalar

    @property
    def device(self) -> torch.device:
        return self.tape.device

    def __getitem__(self, index: Any) -> "Scalar":
        return self.tape.record("getitem", take, (self, index))

    def __iter__(self) -> Any:
        return iter([self[index] for index in range(len(self.tape.example(self.place)))])

    def __bool__(self) -> NoReturn:
        self.tape.refuse("branches on a value with `if`, `and`, `or`, `not`, `min` or `max`: use torch.where, & and |")

    def __index__(self) -> NoReturn:
        self.tape.refuse("uses a value as a Python `int`, such as a list's index: index a tensor instead")

    def __float__(self) -> NoReturn:
        self.tape.refuse("uses a value as a Python `float`, as `math` does: use torch's functions")


def tape_in(values: Any) -> Any:
    for value in values:
        if type(value) is Scalar:
            return value.tape
        if isinstance(value, tuple | list) and (tape := tape_in(value)):
            return tape
    return None


_OPERATORS = {
    name: getattr(operator, f"__{name}__")
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
}


def _define(name: str) -> None:
    function = getattr(operator, f"__{name}__")
    setattr(Scalar, f"__{name}__", lambda *operands: operands[0].tape.record(name, function, operands))
    if name in _OPERATORS:
        setattr(Scalar, f"__r{name}__", lambda self, other: self.tape.record(name, function, (other, self)))
        setattr(Scalar, f"__i{name}__", lambda self, other: self._become(function(self, other)))


for _name in (*_OPERATORS, "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    _define(_name)
