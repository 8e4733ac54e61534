"""Measures lines one after another, saving after each, and writes the report."""

import importlib.util
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

from benchmarks import plot, table
from benchmarks.candidate import recorded_in
from benchmarks.meters import synchronize
from benchmarks.processes import within
from benchmarks.records import AUTO, Figure, Line, Options, Row
from benchmarks.results import Results


class ContextLost(Exception):
    """A kernel faulted, and this process can launch no more."""


def run(lines: Sequence[tuple[str, Line]], options: Options, results: Results, path: Path, timeout: float) -> None:
    for group, line in lines:
        if line.name in results.seconds:
            continue
        start = time.perf_counter()
        rows = within(timeout, _measure, line, options)
        for row in rows:
            row.group = group
        results.rows += rows
        results.seconds[line.name] = seconds = time.perf_counter() - start
        results.save(path)
        figures = " ".join(table.cell(row.ours, min(row.ratios().values(), default=None)) for row in rows)
        print(f"{line.name:<16}{seconds:5.1f} s  {figures}", flush=True)
        try:
            synchronize()
        except RuntimeError as error:
            raise ContextLost(f"a kernel faulted on {line.name}") from error


def _measure(line: Line, options: Options) -> list[Row]:
    rows, mishap = [], Figure()
    with recorded_in(mishap), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(kernel not used|runtime disabled)")  # SDPA, as it refuses
        for row in line.measure(options):
            rows.append(row)
    if mishap.failure or mishap.refusal:
        rows.append(Row(line.name, "unfinished", "-", AUTO, mishap))
    return rows


def report(results: Results, path: Path) -> None:
    """Prints the tables, and writes them and the plot beside the JSON at `path`."""
    text = table.render(results)
    path.with_suffix(".md").write_text(text)
    print(f"\n{text}")
    if importlib.util.find_spec("matplotlib") is None:
        print("There is no plot, since matplotlib is not installed.")
    elif results.rows:
        plot.draw(results, path.with_suffix(".png"))
    print(f"Results are in {path} and beside it.")
