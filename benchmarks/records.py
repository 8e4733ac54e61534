"""What the runner hands to a line, and what it gets back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

PASSES = ("forward", "backward")
AUTO = "auto"  # in place of a backend's name: let dispatch choose


class Options(NamedTuple):
    backends: Sequence[str] | None = None  # None: the line's own choice
    peers: Sequence[str] | None = None
    passes: Sequence[str] = PASSES
    seconds: float = 0.8  # of timing on one line, shared among its passes and candidates
    crashed: frozenset[str] = frozenset()  # the attempts on this line that have cost a process

    def with_defaults(self, backends: Sequence[str], peers: Sequence[str]) -> "Options":
        return self._replace(backends=self.backends or backends, peers=peers if self.peers is None else self.peers)


@dataclass
class Figure:
    """One candidate's value, or why it has none."""

    value: float | None = None
    kernel: str = ""  # what ran, where the candidate has a choice
    refusal: str = ""  # it declined the call
    failure: str = ""  # it raised an error, or its result was wrong
    errors: dict[str, float] = field(default_factory=dict)  # of its result, relative to float64 or to a peer's


@dataclass
class Row:
    """One of our backends beside the peers. Rows with the same group and metric form a table."""

    line: str
    metric: str
    unit: str  # more is better if it ends in "/s", otherwise less is
    backend: str  # as asked for
    ours: Figure
    peers: dict[str, Figure] = field(default_factory=dict)
    group: str = ""

    def ratios(self) -> dict[str, float]:
        """Our advantage over each peer that has a value: above 1, ours is better."""
        ours = self.ours.value
        if not ours:
            return {}
        values = {name: figure.value for name, figure in self.peers.items() if figure.value}
        return {name: ours / value if self.unit.endswith("/s") else value / ours for name, value in values.items()}


class Line:
    """Anything that can be measured, and pickled. List it in `lines.GROUPS`, and the runner does the rest."""

    name: str
    device: str

    def measure(self, options: Options) -> Iterable[Row]:
        raise NotImplementedError

    def warm_up(self, options: Options) -> None:
        """Compiles what `measure` needs. Other processes use the GPU meanwhile."""
        list(self.measure(options._replace(seconds=0)))
