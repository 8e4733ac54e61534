"""A Triton forward pass for AMD GPUs: Q stays in registers, and the next K is prefetched under the softmax."""

from collections.abc import Iterator

import torch

from attn.backends.base import Refusal
from attn.backends.triton import tiled as triton_tiled
from attn.backends.triton.common.availability import machine_refusals
from attn.core.facts import Facts
from attn.core.problem import Gradients, Outputs, Problem, Upstream

__all__ = ["NAME", "backward", "backward_refusals", "forward", "forward_refusals", "machine_refusals", "reservations"]

NAME = "rocm_qr"
DTYPES = (torch.float16, torch.bfloat16)
SMALL_HEAD_DIM = 64


def forward_refusals(facts: Facts) -> Iterator[Refusal]:
    if facts.dtype in DTYPES:
        yield from triton_tiled.forward_refusals(facts)
    else:
        yield Refusal(f"takes float16 and bfloat16, not {facts.dtype}")
    if facts.dropout:
        yield Refusal("has no dropout")
    if facts.page_size:
        yield Refusal("does not read paged keys")
    if facts.quantized:
        yield Refusal("does not read quantized keys or values")


def backward_refusals(facts: Facts) -> Iterator[Refusal]:
    yield Refusal(f"has no backward pass, so training takes op=({NAME!r}, None)")


def reservations(facts: Facts) -> Iterator[Refusal]:
    if facts.target.platform != "rocm":
        yield Refusal(f"is laid out for AMD GPUs, not {facts.target}")
    widest = max(facts.head_dim, facts.value_dim)
    if widest <= SMALL_HEAD_DIM:
        yield Refusal(f"is meant for head dimensions above {SMALL_HEAD_DIM}, not {widest}")


def forward(problem: Problem, outputs: Outputs) -> None:
    from attn.backends.triton.rocm_qr.kernel import compute_output

    compute_output(problem, outputs)


def backward(problem: Problem, saved: Outputs, upstream: Upstream, gradients: Gradients) -> None:
    raise NotImplementedError("rocm_qr has no backward pass: pair it with triton_tiled")
