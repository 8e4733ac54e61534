"""Functions that Dynamo must put in its graph whole. Traced code imports `attn.ops.dynamo` before it calls one."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

OPAQUE: list[Callable[..., Any]] = []


def opaque_to_dynamo(function: Function) -> Function:
    OPAQUE.append(function)
    return function
