"""Values that are bound at launch, and the tracing of host code that uses them.

A backend's host code runs once for each spec, with a `Bound` in place of every address, length and stride. What it
does with them is written down as one straight function, which is all that later calls run. A `Bound` has no truth
value, so nothing that the spec lacks can steer a choice. Given plain values, the same host code simply runs.
"""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any


class Bound:
    """An expression: `template` with its `operands` filled in. What its class tells of it comes along."""

    def __init__(
        self, template: str, *operands: Any, least: float = -math.inf, most: float = math.inf, multiple_of: int = 1
    ) -> None:
        self.template, self.operands = template, operands
        self.least, self.most, self.multiple_of = least, most, multiple_of

    def __bool__(self) -> bool:
        if self.least > 0:
            return True
        raise TypeError("a choice depends on a value that is bound at launch: class it in the spec, or use switch()")

    def __mul__(self, other: Any) -> Any:
        if type(other) is int and other in (0, 1):
            return self if other else 0
        bounds = {"least": self.least * least(other), "most": self.most * most(other)}
        positive = self.least > 0 and least(other) > 0
        return Bound(
            "{} * {}", self, other, multiple_of=self.multiple_of * multiple_of(other), **bounds if positive else {}
        )

    __rmul__ = __mul__

    def __neg__(self) -> "Bound":
        return Bound("-{}", self, least=-self.most, most=-self.least)

    def __floordiv__(self, other: Any) -> "Bound":
        known = type(other) is int and other > 0 and math.isfinite(self.most - self.least)
        bounds: Any = {"least": self.least // other, "most": self.most // other} if known else {}
        return Bound("{} // {}", self, other, **bounds)

    def __rfloordiv__(self, other: Any) -> "Bound":
        return Bound("{} // {}", other, self)

    def __getitem__(self, index: int) -> "Bound":
        return Bound("{}[{}]", self, index)

    __iter__ = None  # or Python would iterate by index, for ever


def _define(name: str, symbol: str) -> None:
    setattr(Bound, f"__{name}__", lambda self, other: Bound(f"{{}} {symbol} {{}}", self, other))
    setattr(Bound, f"__r{name}__", lambda self, other: Bound(f"{{}} {symbol} {{}}", other, self))


for _operator in {"add": "+", "sub": "-", "mod": "%", "lshift": "<<"}.items():
    _define(*_operator)


class Once(Bound):
    """Evaluated once in each launch, where it is first needed, and never merged with another that reads the same."""


class Symbolic:
    """Stands for something larger than a number."""

    @property
    def real(self) -> Bound:
        raise NotImplementedError


def least(value: Any) -> Any:
    return value.least if isinstance(value, Bound) else value


def most(value: Any) -> Any:
    return value.most if isinstance(value, Bound) else value


def multiple_of(value: Any) -> int:
    """A number that divides it. Zero is its own, as `math.gcd` expects."""
    return value.multiple_of if isinstance(value, Bound) else value


def smallest(*values: Any) -> Any:
    first, *others = values
    for other in others:
        if most(other) <= least(first) or most(first) <= least(other):
            first = other if most(other) <= least(first) else first
        else:
            bounds = {"least": min(least(first), least(other)), "most": min(most(first), most(other))}
            first = Bound("{0} if {0} < {1} else {1}", first, other, **bounds)
    return first


def later(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which has no effect: at launch if any of them is bound, and otherwise now."""
    return _call(Bound, function, arguments) if is_bound(arguments) else function(*arguments)


def at_launch(function: Callable[..., Any], *arguments: Any) -> Any:
    """The same for a result that is new in each launch, such as a stream or scratch memory."""
    return function(*arguments) if _tracing.current is None else _call(Once, function, arguments)


def run(function: Callable[..., Any], *arguments: Any) -> None:
    """A step of the launch, such as starting a kernel."""
    if _tracing.current is None:
        function(*arguments)
    else:
        _tracing.current.name_of(_call(Once, function, arguments))


def switch(choice: Any, branch: Callable[[Any], None]) -> None:
    """Runs `branch(choice)`. If the choice is bound, a branch is traced for each of its few values as it is met."""
    if not is_bound(choice):
        return branch(choice)
    assert _tracing.current is not None
    parameters = _tracing.current.parameters
    traced: dict[Hashable, Callable[..., None]] = {}

    def take(chosen: Hashable, *arguments: Any) -> None:
        if chosen not in traced:
            traced[chosen] = trace(lambda: branch(chosen), parameters)
        traced[chosen](*arguments)

    run(take, choice, *map(Bound, parameters))


def trace(body: Callable[[], Any], parameters: Sequence[str]) -> Callable[..., Any]:
    """The function of these parameters, each a `Bound(name)` to `body`, that takes its steps and gives its result."""
    outer, _tracing.current = _tracing.current, (function := _Function(parameters))
    try:
        return function.compiled(body())
    finally:
        _tracing.current = outer


class _Function:
    """Only our own templates and integers become source. Every other value is reached through a name."""

    def __init__(self, parameters: Sequence[str]) -> None:
        self.parameters = parameters
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {}
        self._names: dict[Hashable, str] = {name: name for name in parameters}

    def name_of(self, value: Any) -> str:
        if isinstance(value, Symbolic):
            value = value.real
        if isinstance(value, tuple) and is_bound(value):
            items = Bound("(" + "{}, " * len(value) + ")", *value)
            value = items if type(value) is tuple else _call(Bound, tuple.__new__, (type(value), items))
        if not isinstance(value, Bound):
            if value is None or type(value) in (bool, int):
                return repr(value)
            self._constants[name := f"constant_{id(value)}"] = value
            return name
        if value not in self._names:
            expression = value.template.format(*map(self.name_of, value.operands))
            identity = value if isinstance(value, Once) else expression
            if identity not in self._names:
                self._names[identity] = f"value_{len(self._lines)}"
                self._lines.append(f"{self._names[identity]} = {expression}")
            self._names[value] = self._names[identity]
        return self._names[value]

    def compiled(self, result: Any) -> Callable[..., Any]:
        returned = self.name_of(result)
        source = "\n    ".join([f"def traced({', '.join(self.parameters)}):", *self._lines, f"return {returned}"])
        exec(compile(source, "<attn launch>", "exec"), self._constants)
        return self._constants.pop("traced")


class _Tracing(threading.local):
    current: _Function | None = None


_tracing = _Tracing()


def _call(kind: type[Bound], function: Callable[..., Any], arguments: tuple[Any, ...]) -> Bound:
    return kind("{}(" + "{}, " * len(arguments) + ")", function, *arguments)


def is_bound(value: Any) -> bool:
    return any(map(is_bound, value)) if isinstance(value, tuple) else isinstance(value, Bound | Symbolic)
