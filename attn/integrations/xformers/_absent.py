"""The errors for parts of xformers that attn does not offer."""

from collections.abc import Callable
from typing import Any

PACKAGE = "attn.integrations.xformers"


def public_name(name: str) -> str:
    return name.replace(PACKAGE, "xformers", 1)


def not_offered(name: str) -> str:
    return f"attn stands in for xformers' attention here, and does not offer {public_name(name)}"


def absent_from(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module."""

    def refuse(name: str) -> Any:
        raise AttributeError(not_offered(f"{module}.{name}"))

    return refuse
