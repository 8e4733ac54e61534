"""Prints the tables of a run's ratios to the best peer, for the README and docs/performance.md, and draws them."""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import plot
from benchmarks.installed import NOT_INSTALLED
from benchmarks.peers import TITLES
from benchmarks.records import PASSES, Row
from benchmarks.results import Results
from benchmarks.table import label, markdown

LOSS = 0.95  # a ratio nearer to 1 is within what two runs differ by
TIMED_UNITS = ("TFLOP/s", "GB/s", "us", "ms")
# The groups that the overall mean covers. The others time a forced backend, the CPU or one-off work.
KINDS = {
    "Training": ("grid", "real", "shape", "deterministic", "features"),
    "Sparse masks": ("sparse", "band", "tensor"),
    "Score functions and learned biases": ("score", "mod", "dbias"),
    "Serving": ("decode", "serve", "mla", "topk"),
    "8-bit products": ("fp8",),
    "Small eager calls": ("host",),
    "Whole models": ("generate", "llama", "switch"),
    "Older cards": ("older",),
}
BY_PASS = ("Training", "Older cards")


class Standing(NamedTuple):
    row: Row
    peer: str  # the best one
    ratio: float

    @property
    def line(self) -> str:
        return label(self.row.line, self.row.backend)

    @property
    def name(self) -> str:
        return self.line + " backward" * (self.row.metric == "backward")

    @property
    def kind(self) -> str | None:
        kind = next((kind for kind, groups in KINDS.items() if self.row.group in groups), None)
        return f"{kind}, {self.row.metric}" if kind in BY_PASS else kind

    def __str__(self) -> str:
        ratio = f"{self.ratio:.2f}"
        return f"{f'**{ratio}**' if self.ratio < LOSS else ratio} {TITLES[self.peer]}"


def standings(rows: Sequence[Row]) -> list[Standing]:
    """Of the timed rows on which another library has a figure."""
    found = []
    for row in rows:
        ratios = {peer: ratio for peer, ratio in row.ratios().items() if peer in TITLES}
        if ratios and row.unit in TIMED_UNITS:
            found.append(Standing(row, *min(ratios.items(), key=lambda item: item[1])))
    return found


def render(results: Results) -> str:
    every = standings(results.rows)
    counted = [each for each in every if each.kind]
    parts = [_gaps(results.rows)]
    if counted:
        parts += [markdown(list(_kinds(counted))), _losses(counted)]
    if every:
        parts.append(markdown(list(_lines(every))))
    return "\n\n".join(filter(None, parts)) + "\n"


def draw(results: Results, path: Path) -> None:
    every, machine = standings(results.rows), results.machine
    title = f"attn against the best peer on each line: {machine.get('gpu') or machine.get('cpu')}"
    title += f" standing in for {machine['ATTN_TARGET']}" if "ATTN_TARGET" in machine else ""
    bars = [plot.Bar(each.name, each.ratio, TITLES[each.peer], bool(each.kind)) for each in every]
    plot.draw(bars, LOSS, title, path)


def _kinds(counted: Sequence[Standing]) -> Iterator[list[str]]:
    yield ["Work", "Lines", "Geometric mean against the best peer", "Worst", f"Lines under {LOSS}"]
    kinds = defaultdict(list)
    for each in sorted(counted, key=lambda each: list(KINDS).index(each.kind.split(",")[0])):
        kinds[each.kind].append(each.ratio)
    for kind, ratios in (*kinds.items(), ("All", [each.ratio for each in counted])):
        mean, losses = statistics.geometric_mean(ratios), sum(ratio < LOSS for ratio in ratios)
        yield [kind, str(len(ratios)), f"{mean:.2f}", f"{min(ratios):.2f}", str(losses)]


def _losses(counted: Sequence[Standing]) -> str:
    losses = sorted((each for each in counted if each.ratio < LOSS), key=lambda each: each.ratio)
    cells = [[f"`{each.name}`", f"{each.ratio:.2f}", TITLES[each.peer]] for each in losses]
    return markdown([[f"Under {LOSS}", "Ratio", "Best peer"], *cells]) if cells else f"No line is under {LOSS}."


def _lines(every: Sequence[Standing]) -> Iterator[list[str]]:
    yield ["Line", "Forward", "Backward"]
    lines = defaultdict(lambda: dict.fromkeys(PASSES, ""))
    for each in every:
        lines[each.line]["backward" if each.row.metric == "backward" else "forward"] = str(each)
    yield from ([f"`{line}`", *cells.values()] for line, cells in lines.items())


def _gaps(rows: Sequence[Row]) -> str:
    """What the means leave out."""
    gaps = defaultdict(dict)
    for row in rows:
        if row.ours.failure:
            gaps["attn failed on"][row.line] = None
        if row.ours.refusal.startswith(NOT_INSTALLED):
            gaps["Inputs were not installed for"][row.line] = None
        for peer, figure in row.peers.items():
            if figure.refusal.startswith(NOT_INSTALLED):
                gaps["These peers were not installed, so the ratios may flatter attn:"][peer] = None
            if figure.failure:
                gaps[f"`{peer}` failed on"][row.line] = None
    return "\n".join(f"- {gap} {', '.join(f'`{name}`' for name in names)}." for gap, names in gaps.items())


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.summary", description=__doc__)
    parser.add_argument("results", type=Path, help="a run's JSON file")
    parser.add_argument("--picture", type=Path, help="where to draw every line's ratio")
    arguments = parser.parse_args(argv)
    try:
        results = Results.load(arguments.results)
        if not standings(results.rows):
            raise ValueError(f"no line of {arguments.results} has a figure for both attn and a peer")
        if arguments.picture:
            draw(results, arguments.picture)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print(render(results), end="")


if __name__ == "__main__":
    main(sys.argv[1:])
