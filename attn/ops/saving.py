"""Parts a call's tensors from the rest of it, for autograd to save, and joins them again. Both are traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

from attn.core.bound import Bound, Symbolic, is_bound, trace
from attn.core.problem import Outputs
from attn.ops.call import Call


class Saving(NamedTuple):
    part: Callable[[Call, Outputs], tuple[tuple[Any, ...], tuple[Any, ...]]]  # into tensors and options
    join: Callable[[tuple[Any, ...], tuple[Any, ...]], tuple[Call, Outputs]]
    addresses: Callable[[tuple[Any, ...]], tuple[int, ...]]  # of the tensors
    differentiable: Callable[[Call], tuple[Any, ...]]  # `Call.differentiable`, without the Nones at its end


def saving_of(call: Call, outputs: Outputs) -> Saving:
    """Of a call whose tensors are bound."""
    tensors: list[Bound] = []
    options: list[Bound] = []

    def joined(value: Any, source: Bound) -> Any:
        if isinstance(value, tuple) and _holds_tensors(value):
            return tuple.__new__(type(value), [joined(each, source[index]) for index, each in enumerate(value)])
        if not is_bound(value):
            return value
        name, found = ("tensors", tensors) if _holds_tensors(value) else ("options", options)
        found.append(source)
        return Bound(name)[len(found) - 1]

    whole = joined(call, Bound("call")), joined(outputs, Bound("outputs"))
    addresses = tuple(Bound("tensors[{}].data_ptr()", index) for index in range(len(tensors)))
    differentiable = list(call.differentiable)
    while differentiable[-1] is None:
        differentiable.pop()
    return Saving(
        trace(lambda: (tuple(tensors), tuple(options)), ("call", "outputs")),
        trace(lambda: whole, ("tensors", "options")),
        trace(lambda: addresses, ("tensors",)),
        trace(lambda: tuple(differentiable), ("call",)),
    )


def _holds_tensors(value: Any) -> bool:
    return any(map(_holds_tensors, value)) if isinstance(value, tuple) else isinstance(value, Symbolic)
