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


def note_window(window: int | None, tensor: Tensor) -> None:
    """On a page table or a layer's keys. It is text, which a compiler does not make symbolic."""
    tensor._attn_window = f"window_left={window}"  # type: ignore[attr-defined]


def check_same_window(table: Tensor, keys: Tensor) -> None:
    """Each window numbers its pages for itself, so another's ids would name other sequences' keys."""
    its, theirs = getattr(table, "_attn_window", None), getattr(keys, "_attn_window", None)
    if its is not None and theirs is not None and its != theirs:
        raise MaskError(
            f"attn_bias has the page table of the layers with {its}, but key is from a layer with {theirs}: "
            "use that layer's own mask, step[layer].mask"
        )
