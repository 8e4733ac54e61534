"""What biases need in order to pass through torch.compile and torch.export."""

from collections.abc import Callable
from typing import Any


class _Hidden:
    def __init__(self, value: Any) -> None:
        self.value = value


def call_hiding(kind: type, operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls `operator(function, ...)` so that `function` sees its arguments of this `kind`, but `operator` does not.

    The compiler hands operators such as `checkpoint` to the `__torch_function__` of any argument that has one.
    To turn that dispatch off instead would also turn it off inside `function`.
    """

    def hide(value: Any) -> Any:
        return _Hidden(value) if isinstance(value, kind) else value

    return operator(_call_revealing, _Hidden(args[0]), *_map(hide, args[1:]), **_map(hide, kwargs))


def _call_revealing(function: _Hidden, /, *args: Any, **kwargs: Any) -> Any:
    return function.value(*_map(_reveal, args), **_map(_reveal, kwargs))


def _reveal(value: Any) -> Any:
    return value.value if isinstance(value, _Hidden) else value


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is list or type(value) is tuple:
        return type(value)([_map(change, item) for item in value])
    if isinstance(value, dict):
        return type(value)({name: _map(change, item) for name, item in value.items()})
    return change(value)
