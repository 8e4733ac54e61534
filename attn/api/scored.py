"""Gives a call its `score_mod`, eagerly or under Dynamo.

Dynamo cannot run the tape, nor hand a function to an op. So it traces the user's function on tensors, into its own
graph, between two opaque nodes. When a compiler later runs that graph, the first node gives a tape's scalars in place
of the tensors, and the last finds the function recorded. Dynamo guards all that the function reads, as for any code.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from attn.core.torch_private import functions_traced_since, is_dynamo_inferring_shapes
from attn.ops.call import Call, flatten, unflatten
from attn.ops.opaque import opaque_to_dynamo
from attn.scores import tracing
from attn.scores.errors import FunctionError
from attn.scores.expression import Expression, Node, ScoreMod
from attn.scores.tape import INPUTS, Scalar, tape_in
from attn.scores.tracing import ScoreFunction
from attn.scores.vectorize import call_on_scalars, take

_Pass = Callable[..., tuple[Any, ...]]  # of a call and some tensors
_Function = TypeVar("_Function", bound=_Pass)
_PASSES: dict[str, _Pass] = {}
_trace = tracing.trace
_UNCHANGED = Expression((Node("score", "float"), Node("constant", "float", (), 1.0)), 0, 1)


def takes_score_mod(function: _Function) -> _Function:
    """A graph can hold only its name."""
    _PASSES[function.__name__] = function
    return function


def run_scored(
    function: _Pass, score_mod: ScoreFunction, call: Call, *tensors: Tensor | None, learns: bool = True
) -> tuple[Any, ...]:
    """`function(call, *tensors)`, with the call's `score_mod` set.

    Unless it `learns`, it refuses captured tensors that require grad, so Dynamo must not be given a guess at them.
    """
    if not torch.compiler.is_dynamo_compiling():
        return function(with_score_mod(call, traced(score_mod, call.query)), *tensors)
    import attn.ops.dynamo  # noqa: F401 (see `attn.ops.opaque`)

    for _ in range(1):  # Dynamo does not split a graph inside a loop, but gives up the whole frame
        inputs = _inputs(call.query, call.needs_gradient)
        result = call_on_scalars(score_mod, inputs, _getitem)
        results = _run(function.__name__, learns, inputs[0], result, tensors, *flatten(call))
    return results


def traced(score_mod: ScoreFunction, query: Tensor) -> ScoreMod:
    """Hidden from Dynamo once that is loaded, which after a graph break would try to compile each frame of the tape."""
    global _trace
    if _trace is tracing.trace and "torch._dynamo" in sys.modules:
        _trace = torch.compiler.disable(tracing.trace)
    return _trace(score_mod, query)


def with_score_mod(call: Call, score_mod: ScoreMod) -> Call:
    if torch.jit.is_tracing():
        raise NotImplementedError("torch.jit.trace cannot record a score_mod: use torch.export")
    if not score_mod.learned:
        return call._replace(score_mod=score_mod)
    if call.key_scale is not None or call.value_scale is not None or call.precision is not None:
        what = "a QuantizedKV" if call.precision is None else f"precision={call.precision!r}"
        raise ValueError(
            f"{what} has no gradients, but score_mod captures a tensor that requires grad: use torch.no_grad()"
        )
    return call._replace(score_mod=score_mod, needs_lse=True, needs_gradient=True)


@opaque_to_dynamo
def _inputs(query: Tensor, needs_gradient: bool) -> tuple[Any, ...]:
    tape = tracing.new_tape(query)
    if not is_dynamo_inferring_shapes():
        return tape.inputs()
    # Dynamo would replace an `autograd.Function` by its forward pass if no argument required grad.
    score = torch.zeros((), dtype=tape.dtype, device=query.device, requires_grad=needs_gradient).clone()
    return score, *[torch.zeros((), dtype=torch.int64, device=query.device) for _ in range(INPUTS - 1)]


@opaque_to_dynamo
def _getitem(tensor: Any, index: Any) -> Any:
    return tensor[index] if tape_in((tensor, index)) else take(tensor, index)


@opaque_to_dynamo
def _run(
    name: str, learns: bool, score: Any, result: Any, tensors: tuple[Tensor | None, ...], *flat: Any
) -> tuple[Any, ...]:
    if isinstance(score, Scalar):
        score_mod = tracing.finish(score.tape, result)
    elif not is_dynamo_inferring_shapes():
        raise FunctionError("this compiler has cut a score_mod out of its graph, which attn cannot follow")
    elif drawn := [each for each in functions_traced_since(_inputs) if each.startswith("rand")]:  # no tape sees these
        raise FunctionError(f"score_mod draws random numbers with `{drawn[-1]}`")
    elif learns and isinstance(result, Tensor) and result.requires_grad:
        score_mod = ScoreMod(_UNCHANGED, (result,), (), 1)
    else:
        score_mod = ScoreMod(_UNCHANGED)
    return tuple(_PASSES[name](with_score_mod(unflatten(flat), score_mod), *tensors))
