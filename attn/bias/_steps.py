"""What the host knows of tables that a `PagedKVCache` lends out for one step.

It hangs on the tensors, so it follows them into any mask that is made of them, and is no part of a mask's structure.
"""

from typing import TypedDict

import torch
from torch import Tensor

from attn.bias._checks import MaskError


class StepFacts(TypedDict):
    """A plain dictionary, since `torch.save` stores it with its tensor."""

    ended: bool  # all that compiled code reads, and so guards on: it is the same for every current step
    q_starts: list[int]
    most_rows: int  # of a query, padding included


def attach(facts: StepFacts, *tables: Tensor) -> None:
    for table in tables:
        table._attn_step = facts  # type: ignore[attr-defined]


def facts_of(table: Tensor | None) -> StepFacts | None:
    return getattr(table, "_attn_step", None)


def check_not_ended(name: str, table: Tensor) -> None:
    facts = facts_of(table)
    if facts is not None and facts["ended"]:
        raise MaskError(f"{name} is from a step that has ended: use that of the latest reserve() or prefix_mask()")


def check_rows(q_starts: Tensor | None, rows: int) -> None:
    if not torch.compiler.is_compiling() and (facts := facts_of(q_starts)) is not None:
        tokens = facts["q_starts"][-1]
        if not tokens <= rows <= facts["most_rows"]:
            raise MaskError(f"attn_bias is for a step of {tokens} tokens, but query has {rows} rows")
