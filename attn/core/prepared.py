"""The one cache of prepared launches, and its keys, which are derived from the kinds of a record's fields."""

import functools
import typing
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from attn.core.bound import Bound
from attn.core.kinds import BOUND, Kind

Value = TypeVar("Value")
CAPACITY = 2048

# It starts afresh when full, so that a hit is a plain `get`, with no order of use to keep up.
CACHE: dict[Hashable, Any] = {}


def remember(key: Hashable, prepared: Value) -> Value:
    if len(CACHE) >= CAPACITY:
        CACHE.clear()
    CACHE[key] = prepared
    return prepared


@functools.cache
def declared(record: type) -> dict[str, Any]:
    """Each field's `Kind`, or the record that it is."""
    found: dict[str, Any] = {}
    for name, hint in typing.get_type_hints(record, include_extras=True).items():
        if typing.get_origin(hint) is typing.Union:  # how Python 3.10 reads a default of None
            hint = typing.get_args(hint)[0]
        kinds = [each for each in getattr(hint, "__metadata__", ()) if isinstance(each, Kind)]
        if not kinds and not hasattr(hint, "_fields"):
            raise TypeError(f"{record.__name__}.{name} must be declared keyed, classed or bound")
        found[name] = kinds[0] if kinds else hint
    return found


def describer(record: type) -> Callable[..., tuple[Hashable, ...]]:
    """The function from a record's fields to their classes. It is written out, since every call runs it."""
    leaves = list(_leaves(record, ""))
    variables = {path.rpartition("__")[2]: path for path, _ in leaves}
    namespace: dict[str, Any] = {f"classify_{path}": kind.classify for path, kind in leaves}

    def class_of(path: str, kind: Kind) -> str:
        if kind.classify is None:
            return path
        call = f"classify_{path}({', '.join([path, *map(variables.__getitem__, kind.reads)])})"
        if (default := defaults.get(path)) is not None:  # most calls leave it so, and are spared a function
            namespace[f"default_{path}"] = default
            return f"{kind.classify(default)!r} if {path} is default_{path} else {call}"
        return f"None if {path} is None else {'True' if kind is BOUND else call}"

    defaults = dict(_defaults(record, ""))
    classes = [class_of(*leaf) for leaf in leaves]
    nested = {name: kind for name, kind in declared(record).items() if not isinstance(kind, Kind)}
    lines = [f"{_pattern(kind, f'{name}__')} = {name}" for name, kind in nested.items()]
    lines.append(f"return ({', '.join(classes)},)")
    exec("\n    ".join([f"def describe({', '.join(declared(record))}):", *lines]), namespace)
    return namespace["describe"]


def restore(record: Any, classes: tuple[Hashable, ...]) -> Any:
    """The record as traced host code sees it, with each of its own fields a parameter of the launch."""
    remaining = iter(classes)

    def restored(kind: Any, source: Bound) -> Any:
        if not isinstance(kind, Kind):
            return kind(*(restored(each, source[index]) for index, each in enumerate(declared(kind).values())))
        found = next(remaining)
        return None if found is None else kind.restore(found, source)

    return record(*(restored(kind, Bound(name)) for name, kind in declared(record).items()))


def _leaves(record: type, prefix: str) -> Iterator[tuple[str, Kind]]:
    for name, kind in declared(record).items():
        yield from [(prefix + name, kind)] if isinstance(kind, Kind) else _leaves(kind, f"{prefix}{name}__")


def _defaults(record: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, kind in declared(record).items():
        if not isinstance(kind, Kind):
            yield from _defaults(kind, f"{prefix}{name}__")
        elif kind is not BOUND:
            yield prefix + name, record._field_defaults.get(name)


def _pattern(record: type, prefix: str) -> str:
    fields = declared(record).items()
    names = (prefix + name if isinstance(kind, Kind) else _pattern(kind, f"{prefix}{name}__") for name, kind in fields)
    return f"({', '.join(names)},)"
