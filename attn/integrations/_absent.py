"""The errors for parts of an aliased library that attn does not offer."""

from collections.abc import Callable
from typing import Any


def public_name(name: str) -> str:
    return name.removeprefix("attn.integrations.")


def not_offered(name: str) -> str:
    name = public_name(name)
    return f"attn stands in for the attention of {name.partition('.')[0]} here, and does not offer {name}"


def absent_from(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module."""

    def refuse(name: str) -> Any:
        raise AttributeError(not_offered(f"{module}.{name}"))

    return refuse
