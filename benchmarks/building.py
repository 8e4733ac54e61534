"""Lines that time the making of a mask from a rule, which a program does again for each batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attn
from benchmarks import rules
from benchmarks.meters import synchronize
from benchmarks.peers import flex
from benchmarks.race import Entry, Race, RacedLine, microseconds
from benchmarks.records import AUTO, Options
from benchmarks.speed import WorkloadLine


@dataclass(frozen=True)
class MaskBuildingLine(WorkloadLine, RacedLine):
    """The two must agree on which of Flex's blocks hold a visible key."""

    def races(self, options: Options) -> Iterator[Race]:
        rule, length = rules.rule(self.workload), self.workload.length

        def blocks_of_ours(mask: attn.bias.FunctionMask) -> Tensor:
            visible = mask.materialize((length, length), torch.float16, self.device).isfinite()
            return visible.view(length // rules.BLOCK, rules.BLOCK, -1, rules.BLOCK).any(3).any(1)

        def theirs(eager: bool) -> Entry:
            return _entry(flex.mask_builder(rule, length, self.device, eager), lambda mask: mask.to_dense()[0, 0])

        build = partial(attn.bias.FunctionMask, rule, length, length, device=self.device)
        peers = {"flex": partial(theirs, eager=False), "flex, eager": partial(theirs, eager=True)}
        peers = peers if "flex" in options.with_defaults([AUTO], self.peers).peers else {}
        ours = {AUTO: partial(_entry, build, blocks_of_ours)}
        yield Race("building a mask", "us", microseconds, ours, peers, tolerance=1e-6, with_host=True)


def _entry(build: Callable[[], Any], blocks_of: Callable[[Any], Tensor]) -> Entry:
    return Entry(lambda: (build(), synchronize()), {"blocks": blocks_of(build()).float()})
