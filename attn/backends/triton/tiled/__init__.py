"""Portable Triton kernels with every mask and feature, forward and backward."""

from collections.abc import Iterator

import torch

from attn.backends.base import Refusal
from attn.backends.triton.common.availability import machine_refusals, reservations
from attn.core.facts import Facts
from attn.core.problem import Gradients, Outputs, Problem, Upstream

__all__ = ["NAME", "backward", "backward_refusals", "forward", "forward_refusals", "machine_refusals", "reservations"]

NAME = "triton_tiled"
BATCH_INVARIANT = True
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_HEAD_DIM = 512


def forward_refusals(facts: Facts) -> Iterator[Refusal]:
    if facts.dtype not in DTYPES:
        yield Refusal(f"takes float16, bfloat16 and float32, not {facts.dtype}")
    for name, dtype in (("output", facts.out_dtype), ("bias", facts.bias_dtype)):
        if dtype is not None and dtype.itemsize == 1:
            yield Refusal(f"has no kernel for a {dtype} {name}")
    widest = max(facts.head_dim, facts.value_dim)
    if widest > MAX_HEAD_DIM:
        yield Refusal(f"takes head dimensions up to {MAX_HEAD_DIM}, not {widest}")


backward_refusals = forward_refusals


def forward(problem: Problem, outputs: Outputs) -> None:
    from attn.backends.triton.tiled.output import compute_output

    compute_output(problem, outputs)


def backward(problem: Problem, saved: Outputs, upstream: Upstream, gradients: Gradients) -> None:
    from attn.backends.triton.tiled.gradients import compute_gradients

    compute_gradients(problem, saved, upstream, gradients)
