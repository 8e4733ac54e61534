"""One measurement: each candidate runs once and is checked, and those that pass are timed in turns."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.attempts import announce, recorded_in
from benchmarks.candidate import Results
from benchmarks.check import MAX_DIFFERENCE, difference
from benchmarks.meters import HostClock, clock_for, median_seconds
from benchmarks.records import Figure, Line, Options, Row


class Entry(NamedTuple):
    """A candidate that is warm, and ready to be timed."""

    call: Callable[[], object]
    results: Results  # to hold against the others'; empty if it computes something else
    kernel: str = ""
    errors: Mapping[str, float] = {}  # from a check of its own


Entrants = Mapping[str, Callable[[], Entry]]


class Race(NamedTuple):
    metric: str
    unit: str
    value: Callable[[float], float]  # from the seconds of one call
    ours: Entrants
    peers: Entrants
    tolerance: float = MAX_DIFFERENCE
    with_host: bool = False  # time each call until it returns, and not its work on the GPU

    def enter(self, name: str, options: Options) -> Entry:
        announce(f"{self.metric}: {name}", options)
        return {**self.ours, **self.peers}[name]()

    def run(self, line: Line, options: Options, seconds: float) -> list[Row]:
        figures, results, clocks = {}, {}, {}
        for name in {**self.ours, **self.peers}:
            figures[name] = figure = Figure()
            with recorded_in(figure):
                entry = self.enter(name, options)
                figure.kernel, figure.errors = entry.kernel, dict(entry.errors)
                clocks[name] = HostClock(entry.call) if self.with_host else clock_for(line.device, entry.call)
                results[name] = entry.results
        self._compare(figures, results)
        right = {name: clock for name, clock in clocks.items() if not figures[name].failure}
        for name, median in median_seconds(right, seconds).items():
            figures[name].value = self.value(median)
        peers = {name: figures[name] for name in self.peers}
        return [Row(line.name, self.metric, self.unit, name, figures[name], peers) for name in self.ours]

    def _compare(self, figures: dict[str, Figure], results: dict[str, Results]) -> None:
        """Ours is wrong if it agrees with no peer. Otherwise the peers that differ from it are."""
        ours, peers = ([name for name in side if results.get(name)] for side in (self.ours, self.peers))
        for name in ours:
            complaints = {peer: self._complaint(results[name], results[peer], figures[name], peer) for peer in peers}
            if complaints and all(complaints.values()):
                figures[name].failure = f"WrongResult: {'; '.join(complaints.values())}"
                continue
            for peer, complaint in complaints.items():
                figures[peer].failure = figures[peer].failure or (complaint and f"WrongResult: {complaint}")

    def _complaint(self, ours: Results, theirs: Results, figure: Figure, peer: str) -> str:
        differences = {name: difference(result, theirs[name]) for name, result in ours.items()}
        for name, found in differences.items():
            if not found < self.tolerance:
                return f"{name} of attn and of {peer} differ by {found:.1e}"
        figure.errors[f"from {peer}"] = max(differences.values())
        return ""


class RacedLine(Line):
    """A line whose every figure comes from a race."""

    def races(self, options: Options) -> Iterator[Race]:
        raise NotImplementedError

    def measure(self, options: Options) -> Iterator[Row]:
        for race in self.races(options):
            yield from race.run(self, options, options.seconds / len(options.passes))

    def warm_up(self, options: Options) -> None:
        """Keeps no candidate's tensors, since the other workers need the memory."""
        for race in self.races(options):
            for name in {**race.ours, **race.peers}:
                with recorded_in(Figure()):
                    race.enter(name, options)


def in_turn(calls: Sequence[Callable[[], object]]) -> Callable[[], object]:
    """A call that makes the next of these."""
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


def microseconds(seconds: float) -> float:
    return seconds * 1e6
