"""What the NamedTuples of a call need in order to pass between compiled frames."""

from typing import Any, TypeVar

_Record = TypeVar("_Record", bound=type)


def replaceable(record: _Record) -> _Record:
    """At a graph break, torch 2.11 rebuilds the result of `_replace` from its spent iterator, as an empty tuple."""

    def make(cls: Any, fields: Any) -> Any:
        return cls(*fields)

    record._make = classmethod(make)  # type: ignore[attr-defined]
    return record
