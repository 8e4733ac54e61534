"""`Step`: what one forward pass needs to know of its tokens."""

from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from attn.bias import SequenceMask
from attn.cache import _checks as checks
from attn.core.storage import Unstorable


@dataclass(frozen=True, eq=False, kw_only=True)
class Step(Unstorable):
    """One forward pass over new tokens, as `reserve` returns it. It ends at the next `reserve` or `prefix_mask`.

    Where layers differ in their windows, `mask` and `slots` differ too, and are read from `step[layer]`. Read the
    fields by name, since later releases may add some.

    Attributes:
        mask: A causal `SequenceMask`, for a query that holds all of the step's tokens, with or without the padding.
            `dataclasses.replace(step.mask, window_left=1023)` narrows it, but frees no pages.
        slots: [tokens]: where each token is stored, or -1 for padding.
        positions: [tokens]: each token's position from the start of its sequence, or 0 for padding.
    """

    mask: SequenceMask
    slots: Tensor
    positions: Tensor

    _WHY_UNSTORABLE = (
        "it is a view of its cache's tables, and lasts only until the next reserve(). "
        "To save an exported program that takes one, first set program.example_inputs = None"
    )

    def __getitem__(self, layer: int) -> "Step":
        """The step as this layer sees it."""
        return self

    __iter__ = None  # Python would otherwise iterate by `__getitem__`, for ever


def _only_by_layer(name: str) -> Any:
    def refuse(step: Step) -> NoReturn:
        raise AttributeError(f"this cache's layers differ in their windows: use step[layer].{name}")

    return property(refuse)


@dataclass(frozen=True, eq=False, kw_only=True)
class HybridStep(Step):
    """It has no mask or slots of its own: in another window's layer, they would point at other sequences' pages."""

    steps: tuple[Step, ...]  # one for each window
    step_of_layer: tuple[int, ...]
    mask: ClassVar[Any] = _only_by_layer("mask")  # type: ignore[misc]
    slots: ClassVar[Any] = _only_by_layer("slots")  # type: ignore[misc]

    def __getitem__(self, layer: int) -> Step:
        return self.steps[self.step_of_layer[layer_index(layer, len(self.step_of_layer))]]


def layer_index(layer: int, layers: int) -> int:
    if not 0 <= (layer := checks.integer("layer", layer)) < layers:
        raise IndexError(f"layer must be from 0 to {layers - 1}, not {layer}")
    return layer


torch.export.register_dataclass(Step, serialized_type_name="attn.cache.Step")
torch.export.register_dataclass(HybridStep, serialized_type_name="attn.cache.HybridStep")
