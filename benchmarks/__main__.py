"""Runs attn beside its peers, and writes JSON, tables and a picture."""

import argparse
import importlib.util
import math
import sys
from pathlib import Path

import torch

from benchmarks import lines, runner, summary, table
from benchmarks.peers import TITLES
from benchmarks.records import PASSES, Line, Options
from benchmarks.results import Results, describe_machine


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
    add("--peers", type=names_among(TITLES, none=[]), help=f"some of {','.join(TITLES)}; or all, or none")
    add("--passes", type=names_among(PASSES), default=PASSES, help="forward, backward, or all (the default)")
    add("--seconds", type=positive, default=Options().seconds, help="of timing on each line (default: %(default)s)")
    add(
        "--timeout",
        type=positive,
        default=runner.TIMEOUT,
        help="seconds after which a line has hung (default: %(default)s)",
    )
    add("--out", type=Path, default=Path("results/benchmarks.json"), help="the JSON file (default: %(default)s)")
    add("--resume", action="store_true", help="keep what the JSON file holds, and add the lines that it lacks")
    add("--warm", action="store_true", help="measure nothing: only compile, into the disk caches")
    add("--jobs", type=positive, help="processes that compile side by side (default: as many as fit)")
    add("--redraw", type=Path, metavar="JSON", help="measure nothing: write the tables and picture of an earlier run")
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


def results_for(path: Path, resume: bool) -> Results:
    if path.suffix != ".json":
        raise ValueError(f"--out must name a .json file, not {path}")
    path.parent.mkdir(parents=True, exist_ok=True)
    machine = describe_machine()
    results = Results.load(path) if resume and path.exists() else Results(machine)
    for name in ("gpu", "ATTN_TARGET"):
        if results.machine.get(name) != machine.get(name):
            raise ValueError(f"{path} was measured with {name} {results.machine.get(name)}, not {machine.get(name)}")
    return results


def report(results: Results, path: Path) -> None:
    """Prints the summary, and writes it with the full tables and the picture beside the JSON at `path`."""
    print(f"\n{(text := summary.render(results))}")
    path.with_suffix(".md").write_text(f"{text}\n{table.render(results)}")
    if importlib.util.find_spec("matplotlib") is None:
        print("There is no picture, since matplotlib is not installed.")
    elif summary.standings(results.rows):
        summary.draw(results, path.with_suffix(".png"))
    print(f"Results are in {path}. Every figure, and why one is missing, is in {path.with_suffix('.md')}.")


def main(argv: list[str]) -> int:
    parser = make_parser()
    arguments = parser.parse_intermixed_args(argv)
    options = Options(arguments.backends, arguments.peers, arguments.passes, arguments.seconds)
    try:
        jobs = math.ceil(arguments.jobs or runner.default_jobs())
        if arguments.list:
            for group, members in lines.GROUPS.items():
                print(f"{group}: {' '.join(line.name for line in members)}")
        elif arguments.redraw:
            report(Results.load(arguments.redraw), arguments.redraw)
        elif arguments.warm:
            with runner.running(options, jobs, arguments.timeout) as run:
                run.warm_up([line for _, line in choose_lines(arguments.lines)])
        else:
            chosen, results = choose_lines(arguments.lines), results_for(arguments.out, arguments.resume)
            runner.run(chosen, options, results, arguments.out, jobs, arguments.timeout)
            report(results, arguments.out)
            return int(any(row.ours.failure for row in results.rows))
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
