"""`python -m benchmarks.tuning PLAN`: times kernel settings side by side, to choose the rules and tables from.

Each row of the plan names benchmark lines, a pass and a backend, and then changes to the shipped settings:

    d128-1k,d128-4k forward cuda_tiled | overlap=False | stages=3 block_keys=96
    triton-causal backward triton_tiled | dkv=32,128,8,4
    older-int8-fp8-* forward split_k | step_bytes=8192 resident=4

Where the target is not Hopper, a change to cuda_tiled picks the best variant with those fields.
"""

import argparse
import ast
import dataclasses
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from attn.backends.cuda import backward_tiles, forward_tiles
from attn.backends.cuda.sm80 import backward_tiles as sm80_backward_tiles
from attn.backends.cuda.sm80 import forward_tiles as sm80_forward_tiles
from benchmarks import hardware, lines, runner, table
from benchmarks.__main__ import positive, results_for
from benchmarks.attempts import Refused
from benchmarks.decode import DecodeLine
from benchmarks.decode_calls import triton_only
from benchmarks.patched import Patched
from benchmarks.race import Entry, Race, RacedLine
from benchmarks.records import PASSES, Options, Row
from benchmarks.speed import RateLine

Changes = dict[str, Any]
BACKENDS = {"cuda_tiled": RateLine, "triton_tiled": RateLine, "split_k": DecodeLine}  # and the lines that they take


@dataclasses.dataclass(frozen=True)
class Trial(RacedLine):
    name: str
    line: RacedLine
    pass_name: str
    backend: str
    settings: dict[str, Changes]  # by their text in the plan

    @property
    def device(self) -> str:
        return self.line.device

    def races(self, options: Options) -> Iterator[Race]:
        for race in self.line.races(options._replace(backends=[self.backend], passes=[self.pass_name])):
            enter = race.ours[self.backend]
            ours = {text: partial(_under, self.patched(changes), enter) for text, changes in self.settings.items()}
            yield race._replace(ours=ours)

    def measure(self, options: Options) -> Iterator[Row]:
        for race in self.races(options):
            yield from race.run(self.line, options, options.seconds * (len(race.ours) + len(race.peers)))

    def patched(self, changes: Changes) -> Patched:
        if self.backend == "split_k":
            return _with_decoding_table(changes)
        if self.backend == "triton_tiled":
            return _with_tiles(changes)
        if hardware.card(self.device).capability != hardware.HOPPER:
            return _with_fields(sm80_forward_tiles if self.pass_name == "forward" else sm80_backward_tiles, changes)
        rules = forward_tiles if self.pass_name == "forward" else backward_tiles
        choose = rules.choose
        return Patched(mock.patch.object(rules, "choose", lambda *given: changed_variant(choose(*given), changes)))


def _under(patched: Patched, enter: Callable[[], Entry]) -> Entry:
    entry = patched(enter)()
    return entry._replace(call=patched(entry.call))


def read_plan(text: str) -> Iterator[Trial]:
    for number, row in enumerate(text.splitlines(), 1):
        try:
            yield from _trials_in(row, number) if row.strip() and not row.startswith("#") else ()
        except ValueError as error:
            raise ValueError(f"row {number} of the plan, {row.strip()!r}: {error}") from None


def _trials_in(row: str, number: int) -> Iterator[Trial]:
    heading, *texts = (part.strip() for part in row.split("|"))
    if len(heading.split()) != 3:
        raise ValueError("it must begin with lines, a pass and a backend")
    patterns, pass_name, backend = heading.split()
    for word, known in ((pass_name, PASSES), (backend, BACKENDS)):
        if word not in known:
            raise ValueError(f"{word!r} is not one of {', '.join(known)}")
    settings = {"shipped": {}} | {text: dict(map(_change, text.split())) for text in texts}
    if pass_name == "forward" and any("clustered" in changes for changes in settings.values()):
        raise ValueError("the head dim alone decides whether the forward pass is clustered")
    for _, line in lines.select(patterns.split(",")):
        if not isinstance(line, BACKENDS[backend]) or pass_name not in getattr(line, "passes", ["forward"]):
            raise ValueError(f"{line.name} is not a line of one {pass_name} pass on {backend}")
        yield Trial(f"{line.name}, row {number}", line, pass_name, backend, settings)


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


def _with_fields(rules: Any, changes: Changes) -> Patched:
    fitting = rules.fitting

    def matching(*given: Any) -> Iterator[Any]:
        found = [each for each in fitting(*given) if changes.items() <= vars(each).items()]
        if changes and not found:
            raise Refused(f"this card has room for no variant with {changes}")
        return iter(found)

    uncached = mock.patch.object(rules, "choose", rules.choose.__wrapped__)
    return Patched(mock.patch.object(rules, "fitting", matching), uncached)


def _with_tiles(changes: Changes) -> Patched:
    from attn.backends.triton.tiled import plan, tables

    def tiles_for(kernel: Any, *arguments: Any) -> Any:
        return tables.Tiles(*changes[kernel]) if kernel in changes else tables.tiles_for(kernel, *arguments)

    return Patched(mock.patch.object(plan, "tiles_for", tiles_for))


def _with_decoding_table(changes: Changes) -> Patched:
    from attn.backends.triton.decode import plan, tables

    def table_for(target: Any) -> Any:
        return {kind: tuning._replace(**changes) for kind, tuning in tables.table_for(target).items()}

    # Plans are cached, and their keys know no table.
    uncached = mock.patch.object(plan, "_plan", plan._plan.__wrapped__)
    return triton_only(mock.patch.object(plan, "table_for", table_for), uncached)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tuning", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("plan", type=Path)
    parser.add_argument("--seconds", type=positive, default=0.08, help="of timing for each setting")
    parser.add_argument("--out", type=Path, default=Path("results/tuning.json"), help="(default: %(default)s)")
    options = parser.parse_args(argv)
    try:
        trials = list(read_plan(options.plan.read_text()))
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if not trials:
        parser.error(f"{options.plan} has no rows")
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU, and PyTorch finds none")
    try:
        results = results_for(options.out, resume=False)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    chosen = [(trial.name, trial) for trial in trials]  # each has a table of its own
    runner.run(chosen, Options(seconds=options.seconds), results, options.out, runner.default_jobs(), runner.TIMEOUT)
    print(table.render(results))


if __name__ == "__main__":
    main(sys.argv[1:])
