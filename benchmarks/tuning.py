"""`python -m benchmarks.tuning PLAN`: times kernel settings side by side, to choose the rules and tables from.

Each line of the plan names benchmark lines, a pass and a backend, and then changes to the shipped settings:

    d128-1k,d128-4k forward cuda_tiled | overlap=False | stages=3 block_keys=96
    triton-causal backward triton_tiled | dkv=32,128,8,4
"""

import argparse
import ast
import dataclasses
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from attn.backends.cuda import backward_tiles, forward_tiles
from benchmarks import lines
from benchmarks.__main__ import positive
from benchmarks.candidate import ours, recorded_in
from benchmarks.check import Oracle
from benchmarks.meters import DeviceClock, median_seconds
from benchmarks.patched import Patched
from benchmarks.peers import PEERS
from benchmarks.records import Figure
from benchmarks.speed import OUR_SLACK
from benchmarks.workload import Workload, random_inputs

Changes = dict[str, Any]
BACKENDS = ("cuda_tiled", "triton_tiled")
PEERS_BY_PASS = {"forward": ("fa3", "cudnn"), "backward": ("cudnn",)}


class Trial(NamedTuple):
    line: str
    workload: Workload
    pass_name: str
    backend: str
    settings: dict[str, Changes]  # by their text in the plan


def read_plan(text: str) -> Iterator[Trial]:
    for number, row in enumerate(text.splitlines(), 1):
        try:
            yield from _trials_in(row) if row.strip() else ()
        except ValueError as error:
            raise ValueError(f"row {number} of the plan, {row.strip()!r}: {error}") from None


def _trials_in(row: str) -> Iterator[Trial]:
    heading, *texts = (part.strip() for part in row.split("|"))
    if len(heading.split()) != 3:
        raise ValueError("it must begin with lines, a pass and a backend")
    patterns, pass_name, backend = heading.split()
    for word, known in ((pass_name, PEERS_BY_PASS), (backend, BACKENDS)):
        if word not in known:
            raise ValueError(f"{word!r} is not one of {', '.join(known)}")
    settings = {"shipped": {}} | {text: dict(map(_change, text.split())) for text in texts}
    if pass_name == "forward" and any("clustered" in changes for changes in settings.values()):
        raise ValueError("the head dim alone decides whether the forward pass is clustered")
    for _, line in lines.select(patterns.split(",")):
        if not isinstance(getattr(line, "workload", None), Workload):
            raise ValueError(f"{line.name} is not a line of one forward or backward pass")
        yield Trial(line.name, line.workload, pass_name, backend, settings)


def _change(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        raise ValueError(f"{text!r} must be a name, '=' and a Python literal") from None


def changed_variant(variant: Any, changes: Changes) -> Any:
    """Shares the shared memory out anew, but for the buffers that `changes` names."""
    if isinstance(variant, forward_tiles.Forward):
        variant = forward_tiles.with_staging(dataclasses.replace(variant, **{"staging_columns": 0} | changes))
    else:
        fewest = backward_tiles.with_fewest_stages(dataclasses.replace(variant, **changes))
        variant = backward_tiles.with_stages(dataclasses.replace(fewest, **changes))
    return dataclasses.replace(variant, **changes)


def patched_for(trial: Trial, changes: Changes) -> Patched:
    if trial.backend == "triton_tiled":
        from attn.backends.triton.tiled import plan, tables

        def tiles_for(kernel: Any, *arguments: Any) -> Any:
            return tables.Tiles(*changes[kernel]) if kernel in changes else tables.tiles_for(kernel, *arguments)

        return Patched(mock.patch.object(plan, "tiles_for", tiles_for))
    rules = forward_tiles if trial.pass_name == "forward" else backward_tiles
    choose = rules.choose
    return Patched(mock.patch.object(rules, "choose", lambda *arguments: changed_variant(choose(*arguments), changes)))


def run(trial: Trial, seconds: float) -> None:
    inputs = random_inputs(trial.workload)
    candidate, oracle = ours(trial.backend, inputs, trial.pass_name), cache(partial(Oracle, inputs))
    step, clocks, figures = candidate.step(inputs, trial.pass_name), {}, {}
    for name, changes in trial.settings.items():
        with recorded_in(figures.setdefault(name, Figure())):
            changed_step = patched_for(trial, changes)(step)
            results = candidate.results(changed_step)
            clocks[name] = DeviceClock(changed_step)
            if not trial.workload.dropout:
                oracle().check(results, OUR_SLACK)
    for name in PEERS_BY_PASS[trial.pass_name]:
        with recorded_in(Figure()):
            peer_step = PEERS[name](inputs, trial.pass_name).step(inputs, trial.pass_name)
            peer_step()
            clocks[name], figures[name] = DeviceClock(peer_step), Figure()
    times = median_seconds(clocks, seconds * len(clocks))
    print(f"{trial.line} {trial.pass_name} {trial.backend}, TFLOP/s")
    for name, figure in figures.items():
        rate = f"{trial.workload.flops(trial.pass_name) / times[name] / 1e12:6.1f}" if name in times else "     -"
        print(f"  {rate}  {name}  {figure.failure[:150] if figure.failure else ''}".rstrip(), flush=True)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tuning", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("plan", type=Path)
    parser.add_argument("--seconds", type=positive, default=0.08, help="of timing for each setting")
    options = parser.parse_args(argv)
    try:
        trials = list(read_plan(options.plan.read_text()))
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if not trials:
        parser.error(f"{options.plan} has no rows")
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU, and PyTorch finds none")
    for trial in trials:
        run(trial, options.seconds)


if __name__ == "__main__":
    main(sys.argv[1:])
