"""One implementation of attention, set up for one call; and ours."""

import contextlib
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attn
from benchmarks import rules
from benchmarks.attempts import Refused
from benchmarks.records import AUTO
from benchmarks.workload import RULES, SOFTCAP, Inputs

Results = dict[str, Tensor]
Step = Callable[[], Results]


class Candidate(NamedTuple):
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    kernel: str = ""
    heads_first: bool = False  # it takes and gives [B, H, M, K]
    settings: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext  # for both of its passes

    def swap_layout(self, tensor: Tensor) -> Tensor:
        """A view of a [B, M, H, K] tensor in this candidate's layout, or the way back."""
        return tensor.transpose(1, 2) if self.heads_first else tensor

    def step(self, inputs: Inputs, pass_name: str) -> Step:
        """The call to time, whose results are [B, M, H, K]. For the backward pass, the forward runs here, once."""
        operands = [self.swap_layout(operand) for operand in operands_for(inputs, pass_name)]

        def forward() -> Results:
            with self.settings(), torch.no_grad():
                return {"out": self.swap_layout(self.attend(*operands))}

        if pass_name == "forward":
            return forward
        with self.settings():
            out = self.attend(*operands)
        dout, learned = self.swap_layout(inputs.dout), inputs.learned

        def backward() -> Results:
            with self.settings():
                gradients = torch.autograd.grad(out, [*operands, *learned.values()], dout, retain_graph=True)
            gradients = *map(self.swap_layout, gradients[:3]), *gradients[3:]
            return dict(zip(("dq", "dk", "dv", *learned), gradients, strict=True))

        return backward


Builder = Callable[[Inputs, str], Candidate]  # from the inputs and the name of a pass


def operands_for(inputs: Inputs, pass_name: str) -> list[Tensor]:
    return [x.detach().requires_grad_(pass_name == "backward") for x in inputs.operands]


def require_among(inputs: Inputs, *offered: str) -> None:
    if lacking := inputs.workload.features().difference(offered):
        raise Refused(f"is not given {' or '.join(sorted(lacking))}")


def bias_from(classes: ModuleType, inputs: Inputs) -> Any:
    """The call's `attn_bias`, made from a module of xformers' bias classes: theirs or ours."""
    workload = inputs.workload
    if workload.packed:
        packing = classes.BlockDiagonalCausalMask if workload.causal else classes.BlockDiagonalMask
        return packing.from_seqlens(list(workload.packed), device=torch.device(workload.device))
    if workload.window:
        return classes.LowerTriangularFromBottomRightLocalAttentionMask(workload.window)
    return classes.LowerTriangularMask() if workload.causal else inputs.bias


def _our_arguments(inputs: Inputs) -> dict[str, Any]:
    workload = inputs.workload
    arguments = {"attn_bias": bias_from(attn.bias, inputs), "p": workload.dropout}
    if workload.pattern in RULES:
        sizes = workload.rows, workload.length
        arguments["attn_bias"] = attn.bias.FunctionMask(rules.rule(workload), *sizes, device=workload.device)
    if workload.scores == "alibi":
        arguments["attn_bias"] += attn.bias.ALiBi(inputs.table)
    elif workload.scores == "softcap":
        arguments["softcap"] = SOFTCAP
    elif workload.scores in ("table", "decay"):
        arguments["score_mod"] = rules.score_mod(inputs)
    if workload.deterministic:
        arguments["deterministic"] = True
    return arguments


def op_named(backend: str) -> str | tuple[str, ...] | None:
    """`backend` is "auto", a name, or "forward_name+backward_name"."""
    return None if backend == AUTO else tuple(backend.split("+")) if "+" in backend else backend


def ours(backend: str, inputs: Inputs, pass_name: str) -> Candidate:
    """The public call."""
    op = op_named(backend)
    arguments = _our_arguments(inputs) | {"op": op}
    try:
        choice = attn.explain(*operands_for(inputs, pass_name), **arguments)
    except ValueError as error:
        if op is None:
            raise
        raise Refused(str(error)) from error
    for needed in dict.fromkeys(("forward", pass_name)):
        if op is not None and getattr(choice, needed) is None:
            name = op if isinstance(op, str) else op[needed == "backward"]
            reasons = getattr(choice, f"{needed}_reasons")[name]
            raise Refused(f"{name} cannot run the {needed} pass: {'; '.join(reasons)}")
    return Candidate(partial(attn.memory_efficient_attention, **arguments), getattr(choice, pass_name))
