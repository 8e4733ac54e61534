"""`python -m benchmarks.timeline`: what one block of a Hopper kernel does, as a Perfetto trace and a picture."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import torch

import attn
from attn.backends.cuda import timeline
from attn.backends.cuda.timeline import Span

# The first warp of each role.
LANES = {
    "forward": {0: "load K", 1: "load V", 4: "queries 0-63", 8: "queries 64-127", 12: "queries 128-191"},
    "backward": {0: "load Q, dO", 4: "keys, first group", 8: "keys, second group", 12: "dQ"},
}
COLORS = {"load": "#3b6ea5", "multiply": "#d1342b", "softmax": "#e0a030", "gradient": "#8a7bb0", "store": "#5a9b6b"}


def record(direction: str, head_dim: int, length: int, causal: bool) -> list[Span]:
    shape = (max(1, 16384 // length), length, max(1, 2048 // head_dim), head_dim)
    *inputs, dout = (torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(4))
    mask = attn.bias.LowerTriangularMask() if causal else None
    out = attn.memory_efficient_attention(*inputs, mask, op="cuda_tiled")
    with timeline.recording() as spans:
        if direction == "forward":
            attn.memory_efficient_attention(*inputs, mask, op="cuda_tiled")
        else:
            out.backward(dout)
    return [span for span in spans if span.warp in LANES[direction]]


def trace(spans: Sequence[Span], lanes: dict[int, str]) -> dict[str, object]:
    """Chrome's trace format. It has no unit for cycles, so one reads as a nanosecond."""
    names = [{"ph": "M", "name": "thread_name", "pid": 0, "tid": warp, "args": {"name": lanes[warp]}} for warp in lanes]
    slices = [
        {"ph": "X", "name": activity, "pid": 0, "tid": warp, "ts": start / 1000, "dur": (end - start) / 1000}
        for warp, activity, start, end in spans
    ]
    return {"traceEvents": names + slices, "displayTimeUnit": "ns"}


def draw(spans: Sequence[Span], lanes: dict[int, str], cycles: Sequence[int], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    warps = sorted({span.warp for span in spans})
    shown = {activity: color for activity, color in COLORS.items() if any(s.activity == activity for s in spans)}
    figure = Figure(figsize=(11, 1.3 + 0.4 * len(warps)), layout="constrained")
    axes = figure.subplots()
    for row, warp in enumerate(warps):
        own = [span for span in spans if span.warp == warp and span.activity in shown]
        bars = [(span.start, span.end - span.start) for span in own]
        axes.broken_barh(bars, (row - 0.35, 0.7), facecolors=[shown[span.activity] for span in own])
    axes.set_yticks(range(len(warps)), [lanes[warp] for warp in warps])
    axes.set(xlim=tuple(cycles), ylim=(len(warps) - 0.5, -0.5), xlabel="cycles (blank: waiting)", title=title)
    patches = [Patch(color=color, label=activity) for activity, color in shown.items()]
    axes.legend(handles=patches, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, dpi=100)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.timeline", description=__doc__)
    parser.add_argument("direction", choices=LANES)
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--causal", action="store_true")
    parser.add_argument("--cycles", type=int, nargs=2, default=(55000, 75000), help="the part that the picture shows")
    parser.add_argument("--out", type=Path, default=Path("results/timeline.json"), help="the picture goes beside it")
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("needs a Hopper GPU, and torch sees no GPU")

    spans = record(options.direction, options.head_dim, options.length, options.causal)
    lanes = LANES[options.direction]
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(trace(spans, lanes)))
    title = f"{options.direction}, head dim {options.head_dim}, length {options.length}{', causal' * options.causal}"
    draw(spans, lanes, options.cycles, f"{title}, {torch.cuda.get_device_name()}", options.out.with_suffix(".png"))
    print(f"wrote {options.out} (open it at ui.perfetto.dev) and {options.out.with_suffix('.png')}")


if __name__ == "__main__":
    main()
