"""What a backend is given, and what it offers. Importing one must stay cheap: Triton and NVRTC load on first use."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, Protocol

from attn.core.blockscaled import KeyBlocks, QueryRows
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem, Tangents
from attn.core.target import Target

Direction = Literal["forward", "backward", "tangent"]


class Spec(NamedTuple):
    """One pass, as far as its key tells. It has no address, and no exact length or stride: those are bound."""

    target: Target
    problem: Problem
    outputs: Outputs  # that a forward pass fills, and a backward pass reads
    output_gradients: OutputGradients | None = None
    gradients: Gradients | None = None
    op: str | None = None  # the backend that the caller insists on
    needs_gradient: bool = False
    deterministic: bool = False
    precision: str | None = None  # asks for 8-bit products
    # In forward mode, a tangent pass follows the forward pass. It reads `outputs`, and fills their tangents.
    tangents: Tangents | None = None
    output_tangents: Outputs | None = None

    @property
    def direction(self) -> Direction:
        if self.tangents is not None:
            return "tangent"
        return "forward" if self.gradients is None else "backward"


class Refusal(NamedTuple):
    reason: str
    mend: str | None = None  # what the user can do about it, if anything

    def __str__(self) -> str:
        return f"{self.reason} ({self.mend})" if self.mend else self.reason


class Fp8Kernels(Protocol):
    """The steps of a pass with `precision=`."""

    def quantize_keys(self, problem: Problem, blocks: KeyBlocks) -> None: ...

    def quantize_queries(self, problem: Problem, blocks: KeyBlocks, rows: QueryRows) -> None: ...

    def attend(self, problem: Problem, rows: QueryRows | None, blocks: KeyBlocks, outputs: Outputs) -> None:
        """Reads only the shapes of the problem's own K and V. With no `rows`, it quantizes Q itself."""


def no_refusals(_: object) -> Iterable[Refusal]:
    return ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Implementation:
    """An entry of dispatch's priority list."""

    backend: str  # the name that `op=` knows it by, which it may share
    name: str
    # Is traced once for each spec (see `attn.core.bound`). Its steps run on the current stream of the problem's
    # device, which is current, and must fill every element of the results.
    prepare: Callable[[Spec], None]
    # Where a backend has one implementation for each kind of card, dispatch and `explain` look only at the right one.
    built_for: Callable[[Target], bool] = lambda target: True
    machine_refusals: Callable[[Target], Iterable[Refusal]] = no_refusals
    refusals: Callable[[Spec], Iterable[Refusal]] = no_refusals  # on a machine that it serves
    # Why dispatch should pass it over although it could run the call. `op=` overrules these.
    reservations: Callable[[Spec], Iterable[Refusal]] = no_refusals
    batch_invariant: bool = False  # whether it honours `Problem.batch_invariant`
    block_masks: bool = False  # whether it honours the masks of `MaskSpec.by_blocks`
    score_mod: bool = False  # and `Problem.score_mod`
    gathers: bool = False  # whether it serves `MaskSpec.indices`, and then nothing else
    fp8: Fp8Kernels | None = None  # if it serves `precision=`, and then nothing else
    forward_mode: bool = False  # whether it serves the tangent pass, and then nothing else
    parts: "Callable[[Spec], list[Implementation]] | None" = None  # if it is made of other entries
