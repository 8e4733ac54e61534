"""Attention block by block in plain PyTorch: every feature, on any device, in memory linear in length.

It is the one backend that reads a mask's tables on the host, so a call with tables waits for its device.
"""

from collections.abc import Iterable

from attn.backends.base import Refusal
from attn.backends.reference import fp8 as in_eight_bits
from attn.backends.reference.passes import backward, forward
from attn.core.facts import Facts
from attn.core.target import Target

__all__ = ["NAME", "backward", "backward_refusals", "forward", "forward_refusals", "machine_refusals", "reservations"]

NAME = "reference"
BATCH_INVARIANT = True


def machine_refusals(target: Target) -> Iterable[Refusal]:
    return ()


def forward_refusals(facts: Facts) -> Iterable[Refusal]:
    return ()


def backward_refusals(facts: Facts) -> Iterable[Refusal]:
    return ()


def reservations(facts: Facts) -> Iterable[Refusal]:
    return ()
