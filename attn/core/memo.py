"""`Memo`: a cache for paths on which every hit counts."""

from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")


class Memo(dict[Hashable, Value]):
    """Starts afresh when full, so that a hit is a plain `get`, with no order of use to keep up."""

    __slots__ = ("capacity",)

    def __init__(self, capacity: int = 4096) -> None:
        self.capacity = capacity

    def remember(self, key: Hashable, value: Value) -> Value:
        if len(self) >= self.capacity:
            self.clear()
        self[key] = value
        return value
