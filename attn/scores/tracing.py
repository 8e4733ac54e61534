"""From a user's `score_mod` to a `ScoreMod`."""

import hashlib
import math
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor

from attn.core.checks import check_captured
from attn.scores import evaluate
from attn.scores.errors import FunctionError, RefusingRandomness, first_line, is_random, located
from attn.scores.expression import MAX_NODES, MAX_NUMBERS, MAX_TENSORS, Expression, Node, ScoreMod
from attn.scores.lowering import Unlowered, lower
from attn.scores.tape import INPUTS, Scalar, Tape, replay, tape_in
from attn.scores.terms import TooLarge

ScoreFunction = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
CAPACITY = 1024

_FLOAT32_MAX = torch.finfo(torch.float32).max
_expressions: dict[Hashable, Expression] = {}


def trace(score_mod: Any, query: Tensor) -> ScoreMod:
    if not callable(score_mod):
        raise FunctionError(f"score_mod must be a function of (score, b, h, i, j), not {type(score_mod).__name__}")
    tape = new_tape(query)
    with _TracingMode():
        result = score_mod(*tape.inputs())
    return finish(tape, result, score_mod)


class _TracingMode(RefusingRandomness):
    """`torch.tensor` and `as_tensor` would take a Scalar for a list, and never ask it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func is torch.as_tensor or func is torch.tensor) and args and (tape := tape_in(args[:1])):
            if type(args[0]) is not Scalar:
                tape.refuse(f"gives `{func.__name__}` a list of values: use torch.stack")
            dtype = args[1] if len(args) > 1 else (kwargs or {}).get("dtype")
            value = args[0].detach() if func is torch.tensor else args[0]
            return value if dtype is None else value.to(dtype)
        return super().__torch_function__(func, types, args, kwargs)


def new_tape(query: Tensor, role: str = "score_mod") -> Tape:
    return Tape(role, query.device, torch.float64 if query.dtype is torch.float64 else torch.float32)


def _refuse(fault: str, function: Any) -> NoReturn:
    raise FunctionError(located(f"score_mod {fault}", first_line(function)))


def finish(tape: Tape, result: Any, function: Any = None) -> ScoreMod:
    if not isinstance(result, Scalar | Tensor | float):
        _refuse(f"must return one float, not {type(result).__name__}", function)
    key = tape.noted(result, "return"), tape.dtype, *tape.steps
    if (expression := _expressions.get(key)) is None:
        expression = _expression_of(tape, key[0], function)
        if len(_expressions) >= CAPACITY:
            _expressions.clear()
        _expressions[key] = expression
    tensors = tuple([_on_device(tensor, tape) for tensor in tape.tensors])
    learned = sum([tensor.requires_grad << slot for slot, tensor in enumerate(tensors)]) * torch.is_grad_enabled()
    if tape.dtype is torch.float64:
        return ScoreMod(expression, tensors, tuple(tape.numbers), learned)
    numbers = [each * math.inf if type(each) is float and abs(each) > _FLOAT32_MAX else each for each in tape.numbers]
    return ScoreMod(expression, tensors, tuple(numbers), learned)


def _on_device(tensor: Tensor, tape: Tape) -> Tensor:
    """As in torch, a 0-d tensor on the CPU goes with any device. Its value is sent as an argument, with no wait."""
    if tensor.device != tape.device and tensor.is_cpu and tensor.ndim == 0:
        if tensor.requires_grad or type(tensor) is not Tensor:
            return tensor.to(tape.device)
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=tape.device)
    return tensor


def _expression_of(tape: Tape, result: Any, function: Any) -> Expression:
    for what, count, most in (("tensors", len(tape.tensors), MAX_TENSORS), ("numbers", len(tape.numbers), MAX_NUMBERS)):
        if count > most:
            _refuse(f"uses {count} {what}, but may use at most {most}", function)
    for tensor in tape.tensors:
        check_captured(tensor)
    for step, (name, _, _, keywords) in enumerate(tape.steps):
        if is_random(name) and ("training", ("literal", False, bool)) not in keywords:
            tape.refuse(f"draws random numbers with `{name}`", step)
    _check_result(tape, result, function)
    dtypes = [getattr(each, "dtype", None) for each in tape.example(("tuple", *range(INPUTS + len(tape.steps))))]
    try:
        return lower(tape.steps, result, tape.number_types, dtypes)
    except Unlowered as unlowered:
        return _beyond_kernels(tape, result, unlowered.args[0] or 0, unlowered.args[1])
    except TooLarge:
        pass
    _refuse(f"and its derivatives come to more than {MAX_NODES} primitive operations, the most that they may", function)


def _check_result(tape: Tape, result: Any, function: Any) -> None:
    found = tape.example(("tuple", result))[0]
    if isinstance(found, float) or (isinstance(found, Tensor) and found.is_floating_point() and found.numel() == 1):
        return
    given = f"{found.dtype} {list(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
    if type(result) is int and result >= INPUTS:
        tape.refuse(f"must return one float, but `{tape.steps[result - INPUTS][0]}` gives {given}", result - INPUTS)
    _refuse(f"must return one float, not {given}", function)


def _beyond_kernels(tape: Tape, result: Any, place: int, usage: str) -> Expression:
    """Only its name can cross a torch op. That is a digest, so that no other function ever answers to it."""
    steps = tuple(tape.steps)
    described = [(name, getattr(function, "__qualname__", name), *rest) for name, function, *rest in steps]
    name = hashlib.sha256(repr((result, described)).encode()).hexdigest()
    if name not in evaluate.BEYOND_KERNELS:
        operation = steps[place][0] if steps else "return"
        fault = f"uses `{operation}`{usage} the kernels lack, so it runs on the far slower reference backend"
        warnings.warn(tape.located(fault, place if steps else None), stacklevel=2)
        evaluate.BEYOND_KERNELS[name] = lambda *arguments: replay(steps, result, *arguments)
    numbers = tuple(Node("number", kind, (), slot) for slot, kind in enumerate(tape.number_types))
    return Expression(numbers, 0, 0, (), name)
