"""What a backend offers. Each backend's package is itself the implementation of this protocol.

Importing a backend must stay cheap: Triton and CuPy are imported on first use.
A backend whose forward pass honours `Problem.batch_invariant` says so with `BATCH_INVARIANT = True`.
One that serves `precision=` has an attribute `in_eight_bits`: see `attn.backends.fp8`.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from attn.core.facts import Facts
from attn.core.problem import Gradients, Outputs, Problem, Upstream
from attn.core.target import Target

# Starts the same launches on the same addresses, unless it returns False. It keeps no tensor alive.
Replay = Callable[[], bool]


class Refusal(NamedTuple):
    reason: str
    mend: str | None = None  # what the user can do about it, if anything

    def __str__(self) -> str:
        return f"{self.reason} ({self.mend})" if self.mend else self.reason


class Backend(Protocol):
    NAME: str

    def machine_refusals(self, target: Target) -> Iterable[Refusal]:
        """Why this backend cannot run on `target` at all."""

    def forward_refusals(self, facts: Facts) -> Iterable[Refusal]:
        """Why, on a machine that it serves, it cannot run this forward pass."""

    def backward_refusals(self, facts: Facts) -> Iterable[Refusal]: ...

    def reservations(self, facts: Facts) -> Iterable[Refusal]:
        """Why dispatch should pass it over although it could run the call. `op=` overrules these."""

    def forward(self, problem: Problem, outputs: Outputs) -> Replay | None:
        """Launches on the current stream of the current device, which is the problem's. Never synchronises."""

    def backward(self, problem: Problem, saved: Outputs, upstream: Upstream, gradients: Gradients) -> Replay | None: ...
