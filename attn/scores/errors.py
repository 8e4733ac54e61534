"""Errors in users' functions, which name the operation and its line."""

import os
import sys
import traceback
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Line = tuple[str, int]

_OURS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_RANDOM = ("rand", "bernoulli", "poisson", "multinomial", "uniform", "exponential", "geometric", "cauchy", "rrelu")


class FunctionError(ValueError, TypeError):
    """A user's function that cannot be used."""


def users_line() -> Line:
    """Of the innermost caller that is neither attn nor torch."""
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def is_applying_function() -> bool:
    """Whether the caller was called by torch alone, on its way into an `autograd.Function`."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(_OURS[0]):
        if frame.f_code is torch.autograd.Function.apply.__code__:
            return True
        frame = frame.f_back
    return False


def first_line(function: Any) -> Line:
    code = getattr(function, "__code__", None)
    return users_line() if code is None else (code.co_filename, code.co_firstlineno)


def raised_at(error: Exception) -> tuple[Line, str]:
    """The user's line, and its text."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if not each.filename.startswith(_OURS)), frames[-1])
    return (frame.filename, frame.lineno or 0), frame.line or frame.name


def located(fault: str, line: Line) -> str:
    return f"{fault} ({line[0]}, line {line[1]})"


def is_random(name: str) -> bool:
    return name.startswith(_RANDOM) or "dropout" in name or name.rstrip("_") in ("normal", "log_normal")


class RefusingRandomness(TorchFunctionMode):
    """`torch.rand(())` takes no argument by which a tape could see it, and would be drawn once for all scores."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_random(name := getattr(func, "__name__", "")) and (kwargs or {}).get("training", True):
            raise FunctionError(located(f"score_mod draws random numbers with `{name}`", users_line()))
        return func(*args, **(kwargs or {}))
