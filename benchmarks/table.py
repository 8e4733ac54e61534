"""Results as Markdown tables."""

import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchmarks.records import AUTO, Figure, Row
from benchmarks.results import Results

BEST = "best peer"


def by_table(rows: Sequence[Row]) -> dict[str, list[Row]]:
    tables = defaultdict(list)
    for row in rows:
        tables[f"{row.group}: {row.metric} ({row.unit})"].append(row)
    return tables


def peers_with_values(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name, figure in row.peers.items() if figure.value is not None))


def label(line: str, backend: str) -> str:
    return line if backend == AUTO else f"{line} [{backend}]"


def cell(figure: Figure | None, ratio: float | None = None) -> str:
    if figure is None or figure.value is None:
        return "failed" if figure and figure.failure else "-"
    number = f"{figure.value:.0f}" if figure.value >= 100 else f"{figure.value:.3g}"
    return f"{number} ({ratio:.2f}x)" if ratio else number


def render(results: Results) -> str:
    machine = ", ".join(f"{name} {value}" for name, value in results.machine.items())
    tables = [f"### {title}\n\n{markdown(list(_cells(rows)))}" for title, rows in by_table(results.rows).items()]
    legend = "Ratios are attn's advantage: above 1, attn is better."
    return "\n\n".join(filter(None, [machine, _notes(results.rows), legend, *tables])) + "\n"


def _ratios(row: Row) -> dict[str, float]:
    ratios = row.ratios()
    return ratios | {BEST: min(ratios.values())} if ratios else {}


def _cells(rows: Sequence[Row]) -> Iterator[list[str]]:
    peers = peers_with_values(rows)
    columns = [*peers, BEST] if peers else []
    yield ["line", "backend", "attn", *columns]
    for backend in dict.fromkeys(row.backend for row in rows):
        own = [(row, _ratios(row)) for row in rows if row.backend == backend]
        for row, ratios in own:
            theirs = [cell(row.peers.get(name), ratios.get(name)) for name in peers]
            best = [f"{ratios[BEST]:.2f}x" if ratios else "-"] if peers else []
            yield [label(row.line, backend), row.ours.kernel, cell(row.ours), *theirs, *best]
        if peers and len(own) > 1:
            series = [[ratios[name] for _, ratios in own if name in ratios] for name in columns]
            for title, summarise in (("geometric mean", statistics.geometric_mean), ("worst", min)):
                summaries = [_summary(summarise, ratios, len(own)) for ratios in series]
                yield [label(title, backend), "", "", *summaries]


def _summary(summarise, ratios: Sequence[float], lines: int) -> str:
    if not ratios:
        return "-"
    return f"{summarise(ratios):.3f}x" + (f" ({len(ratios)} of {lines})" if len(ratios) < lines else "")


def markdown(cells: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(row)} |".replace("|  |", "| |") for row in cells)
    return "\n".join([header, "|---" * len(cells[0]) + "|", *body])


def _notes(rows: Sequence[Row]) -> str:
    """Why cells are empty, each reason once."""
    lines = defaultdict(dict)
    for row in rows:
        for name, figure in [(label("attn", row.backend), row.ours), *row.peers.items()]:
            if reason := textwrap.shorten(figure.failure or figure.refusal, 300):
                lines[name, "FAILED" if figure.failure else "skipped", reason][row.line] = None
    return "\n".join(
        f"- {name} {verdict} on {', '.join(names) if len(names) <= 4 else f'{len(names)} lines'}: {reason}"
        for (name, verdict, reason), names in lines.items()
    )
