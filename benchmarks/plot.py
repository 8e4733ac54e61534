"""One picture of many ratios, sorted."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

BARS_A_COLUMN = 52
LOSS, TIE, WIN, APART = "#d1342b", "#8c8c8c", "#3b6ea5", "#d9c9a3"
TICKS = (0.1, 0.25, 0.5, 1, 2, 4, 10)


class Bar(NamedTuple):
    name: str
    ratio: float
    peer: str
    counted: bool


def draw(bars: Sequence[Bar], loss: float, title: str, path: Path) -> None:
    """The worst come first. The scale is logarithmic, so that a loss is as long as the opposite win."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    def color(bar: Bar) -> str:
        return APART if not bar.counted else LOSS if bar.ratio < loss else TIE if bar.ratio <= 1 / loss else WIN

    bars = sorted(bars, key=lambda bar: bar.ratio)
    columns = -(-len(bars) // BARS_A_COLUMN)
    height = -(-len(bars) // columns)
    limits = min(bars[0].ratio, 0.5) / 1.1, max(bars[-1].ratio, 2) * 1.1
    figure = Figure(figsize=(max(8, 5.5 * columns), 1.3 + 0.17 * height), layout="constrained")
    figure.suptitle(title)
    for column, axes in enumerate(figure.subplots(1, columns, squeeze=False).flat):
        own = bars[column * height : (column + 1) * height]
        places = range(len(own))
        axes.barh(places, [bar.ratio - 1 for bar in own], left=1, color=[color(bar) for bar in own])
        axes.set_xscale("log")
        axes.set_xticks(TICKS, [f"{tick:g}x" for tick in TICKS])
        axes.set_xticks([], minor=True)
        axes.set_yticks(places, [bar.name for bar in own], fontsize=8)
        axes.secondary_yaxis("right").set_yticks(places, [f"{bar.ratio:.2f} {bar.peer}" for bar in own], fontsize=8)
        axes.set(xlim=limits, ylim=(height - 0.4, -0.6), axisbelow=True)
        axes.grid(alpha=0.25)
        axes.axvline(1, color="black", linewidth=0.8)
    meanings = {
        LOSS: f"attn is slower (under {loss})",
        TIE: "about level",
        WIN: "attn is faster",
        APART: "not counted in the table",
    }
    patches = [Patch(color=each, label=text) for each, text in meanings.items() if each in map(color, bars)]
    figure.legend(handles=patches, loc="outside lower center", ncols=len(patches), frameon=False)
    figure.savefig(path, dpi=100)
