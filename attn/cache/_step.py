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
    """One forward pass over new tokens. It ends at the cache's next `reserve` or `prefix_mask`.

    Where layers differ in their windows, `mask` and `slots` differ too, and are read from `step[layer]`.
    """

    mask: SequenceMask  # causal, over queries packed in the order of the reservation
    slots: Tensor  # [tokens], -1 for padding
    positions: Tensor  # [tokens], 0 for padding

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
