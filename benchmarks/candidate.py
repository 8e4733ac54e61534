"""One implementation of attention, set up for one call; and ours."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import attn
from benchmarks.records import AUTO, Figure
from benchmarks.workload import Inputs

Step = Callable[[], Tensor | tuple[Tensor, ...]]


class Refused(Exception):
    """The candidate is not installed, or does not offer this call."""


@contextlib.contextmanager
def recorded_in(figure: Figure) -> Iterator[None]:
    """Whatever goes wrong with one candidate costs its figure and nothing else."""
    try:
        yield
    except Refused as refusal:
        figure.refusal = str(refusal)
    except Exception as error:
        figure.failure = f"{type(error).__name__}: {error}"[:2000]


class Candidate(NamedTuple):
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    kernel: str = ""
    heads_first: bool = False  # it takes and gives [B, H, M, K]

    def swap_layout(self, tensor: Tensor) -> Tensor:
        """A view of a [B, M, H, K] tensor in this candidate's layout, or the way back."""
        return tensor.transpose(1, 2) if self.heads_first else tensor

    def step(self, inputs: Inputs, pass_name: str) -> Step:
        """The call to time. For the backward pass, the forward runs here, once."""
        operands = [self.swap_layout(operand) for operand in operands_for(inputs, pass_name)]
        if pass_name == "forward":
            return partial(self.attend, *operands)
        out = self.attend(*operands)
        return partial(torch.autograd.grad, out, operands, self.swap_layout(inputs.dout), retain_graph=True)

    def results(self, step: Step) -> dict[str, Tensor]:
        result = step()
        named = {"out": result} if isinstance(result, Tensor) else dict(zip(("dq", "dk", "dv"), result, strict=True))
        return {name: self.swap_layout(tensor) for name, tensor in named.items()}


Builder = Callable[[Inputs, str], Candidate]  # from the inputs and the name of a pass


def operands_for(inputs: Inputs, pass_name: str) -> list[Tensor]:
    return [x.detach().requires_grad_(pass_name == "backward") for x in (inputs.query, inputs.key, inputs.value)]


def bias_from(classes, inputs: Inputs):
    """The call's `attn_bias`, made from a module of xformers' bias classes: theirs or ours."""
    workload = inputs.workload
    if workload.packed:
        return classes.BlockDiagonalCausalMask.from_seqlens(list(workload.packed), device=torch.device(workload.device))
    if workload.window:
        return classes.LowerTriangularFromBottomRightLocalAttentionMask(workload.window)
    if inputs.bias is not None:
        return inputs.bias.expand(workload.batch, -1, -1, -1)
    return classes.LowerTriangularMask() if workload.causal else None


def ours(backend: str, inputs: Inputs, pass_name: str) -> Candidate:
    """The public call. `backend` is "auto", a name, or "forward_name+backward_name"."""
    op = None if backend == AUTO else tuple(backend.split("+")) if "+" in backend else backend
    arguments = {"attn_bias": bias_from(attn.bias, inputs), "p": inputs.workload.dropout, "op": op}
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
