"""Results as bar charts, one for each table."""

from pathlib import Path

from benchmarks.results import Results
from benchmarks.table import by_table, label, peers_with_values

OUR_COLOR = "#d1342b"
PEER_COLORS = ("#3b6ea5", "#e0a030", "#5a9b6b", "#8a7bb0", "#8c8c8c", "#58b3c4")


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    tables = by_table(results.rows)
    most_rows = max(map(len, tables.values()))
    figure = Figure(figsize=(max(7, 0.7 * most_rows + 2), 3.2 * len(tables)), layout="constrained")
    figure.suptitle(f"attn on {results.machine.get('gpu') or results.machine['cpu']}, torch {results.machine['torch']}")
    colors = {name: PEER_COLORS[i % len(PEER_COLORS)] for i, name in enumerate(peers_with_values(results.rows))}

    for axes, (title, rows) in zip(figure.subplots(len(tables), squeeze=False).flat, tables.items(), strict=True):
        series = {"attn": [row.ours for row in rows]}
        series |= {name: [row.peers.get(name) for row in rows] for name in peers_with_values(rows)}
        width = 0.8 / len(series)
        for place, (name, bars) in enumerate(series.items()):
            centers = [index - 0.4 + (place + 0.5) * width for index in range(len(rows))]
            heights = [(bar and bar.value) or 0 for bar in bars]
            axes.bar(centers, heights, width, label=name, color=colors.get(name, OUR_COLOR))
        axes.set_xticks(range(len(rows)), [label(row.line, row.backend) for row in rows], rotation=25, ha="right")
        axes.set(title=title, axisbelow=True, xlim=(-0.6, max(len(rows), 4) - 0.4))
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, dpi=110)
