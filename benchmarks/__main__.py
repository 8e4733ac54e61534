"""Runs attn beside its peers, and writes JSON, a table and a plot."""

import argparse
import math
import os
import sys
import time
from pathlib import Path

import torch

from benchmarks import lines, runner
from benchmarks.peers import PEERS
from benchmarks.processes import warm_up
from benchmarks.records import PASSES, Line, Options
from benchmarks.results import Results, describe_machine

MAX_RESTARTS = 2


def names_among(known, **shorthands):
    def names(text: str) -> list[str]:
        chosen = {"all": list(known), **shorthands}.get(text, text.split(","))
        if unknown := [name for name in chosen if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return chosen

    return names


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("lines", nargs="*", help="groups, lines, patterns like 'd128-*', or all (default: grid, or cpu with no GPU)")
    add("--list", action="store_true", help="show the groups and their lines")
    add("--backends", type=lambda text: text.split(","), help="ours, by commas: auto, a name, or forward+backward")
    add("--peers", type=names_among(PEERS, none=[]), help=f"some of {','.join(PEERS)}; or all, or none")
    add("--passes", type=names_among(PASSES), default=PASSES, help="forward, backward, or all (the default)")
    add("--seconds", type=positive, default=Options().seconds, help="of timing on each line (default: %(default)s)")
    add("--timeout", type=positive, default=300, help="seconds on one line that end the run (default: %(default)s)")
    add("--out", type=Path, default=Path("results/benchmarks.json"), help="the JSON file (default: %(default)s)")
    add("--resume", action="store_true", help="keep what the JSON file holds, and add the lines that it lacks")
    add("--warm", action="store_true", help="measure nothing: only compile, in parallel, into the disk caches")
    add("--jobs", type=positive, default=min(os.cpu_count() or 1, 16), help="processes for --warm")
    add("--redraw", type=Path, metavar="JSON", help="measure nothing: write the table and plot of an earlier run")
    return parser


def choose_lines(patterns: list[str]) -> list[tuple[str, Line]]:
    has_gpu = torch.cuda.is_available()
    chosen = lines.select(patterns or ["grid" if has_gpu else "cpu"])
    runnable = [(group, line) for group, line in chosen if has_gpu or line.device == "cpu"]
    if not runnable:
        raise ValueError(f"{' '.join(patterns)} needs a GPU, and PyTorch finds none; the group 'cpu' runs here")
    if len(runnable) < len(chosen):
        print(f"Leaving out {len(chosen) - len(runnable)} lines that need a GPU.")
    return runnable


def measure(chosen: list[tuple[str, Line]], options: Options, arguments: argparse.Namespace, argv: list[str]) -> int:
    path = arguments.out
    if path.suffix != ".json":
        raise ValueError(f"--out must name a .json file, not {path}")
    results = Results.load(path) if arguments.resume and path.exists() else Results(describe_machine())
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        runner.run(chosen, options, results, path, arguments.timeout)
    except runner.ContextLost as error:
        if results.restarts < MAX_RESTARTS and any(line.name not in results.seconds for _, line in chosen):
            print(f"Going on in a new process: {error}.", flush=True)
            results.restarts += 1
            results.save(path)
            os.execv(sys.executable, [sys.executable, "-m", "benchmarks", "--resume", *argv])
        print(f"Stopping: {error}.")
    runner.report(results, path)
    return int(any(row.ours.failure for row in results.rows))


def main(argv: list[str]) -> int:
    parser = make_parser()
    arguments = parser.parse_intermixed_args(argv)
    options = Options(arguments.backends, arguments.peers, arguments.passes, arguments.seconds)
    try:
        if arguments.list:
            for group, members in lines.GROUPS.items():
                print(f"{group}: {' '.join(line.name for line in members)}")
        elif arguments.redraw:
            runner.report(Results.load(arguments.redraw), arguments.redraw)
        elif arguments.warm:
            start = time.perf_counter()
            chosen = [line for _, line in choose_lines(arguments.lines)]
            warm_up(chosen, options, math.ceil(arguments.jobs), arguments.timeout)
            print(f"Warmed up in {time.perf_counter() - start:.0f} s.")
        else:
            return measure(choose_lines(arguments.lines), options, arguments, argv)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
