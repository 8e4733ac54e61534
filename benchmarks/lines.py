"""Every line, by group. A new kind of line is a class that follows `records.Line`, listed here."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch

from benchmarks import decode, fp8, host
from benchmarks.first_call import FirstCallLine
from benchmarks.generation import GenerationLine
from benchmarks.memory import MemoryLine
from benchmarks.peers import PEERS
from benchmarks.records import AUTO, Line
from benchmarks.ring import RingLine
from benchmarks.soak import SoakLine
from benchmarks.speed import RateLine
from benchmarks.training import BATCHES, TrainingLine
from benchmarks.workload import Workload

K = 1024
PACKED_LENGTHS = (5000, 37, 2900, 811, 129, 3500, 64, 1200, 450, 2293)
ON_CPU = {"dtype": torch.float32, "device": "cpu"}
# Compiling Flex for a line takes longer than timing all the others on it.
QUICK_PEERS = tuple(name for name in PEERS if name != "flex")

GROUPS: dict[str, Sequence[Line]] = {
    "grid": [
        RateLine(
            f"d{head_dim}-{length}k{'-causal' if causal else ''}",
            Workload(16 // length, length * K, 2048 // head_dim, head_dim, causal),
            peers=QUICK_PEERS,
        )
        for head_dim in (64, 128, 256)
        for causal in (False, True)
        for length in (1, 4, 16)
    ],
    "features": [
        RateLine("packed", Workload(1, sum(PACKED_LENGTHS), causal=True, packed=PACKED_LENGTHS)),
        RateLine("window", Workload(1, 16 * K, causal=True, window=K)),
        RateLine("bias", Workload(4, 4 * K, bias=True)),
        RateLine("dropout", Workload(4, 4 * K, causal=True, dropout=0.1)),
        RateLine("d40", Workload(8, 4 * K, 8, 40)),
        RateLine("length-197", Workload(256, 197, 12, 64)),
        RateLine("d512", Workload(4, 4 * K, 4, 512)),
        RateLine("float32", Workload(2, 4 * K, 16, 64, dtype=torch.float32)),
    ],
    "decode": decode.LINES,
    "fp8": fp8.LINES,
    "triton": [RateLine("triton-causal", Workload(4, 4 * K, causal=True), ["triton_tiled"])],
    "memory": [
        MemoryLine(
            "memory-gpu",
            Workload(1, 16000, causal=True),
            [AUTO, "cuda_tiled", "triton_tiled", "reference"],
            ["cudnn"],
        )
    ],
    "host": [*host.LINES, GenerationLine(1), GenerationLine(8), SoakLine("host-soak")],
    "ring": [RingLine("ring-128k", Workload(1, 128 * K, causal=True), ranks=8)],
    "llama": [TrainingLine(batch, compiled) for compiled in (False, True) for batch in BATCHES],
    "start": [FirstCallLine("first-call", Workload(1, K, causal=True))],
    "cpu": [
        RateLine("cpu-causal", Workload(1, 4 * K, 8, 64, causal=True, **ON_CPU), ["reference"], ["sdpa"]),
        MemoryLine("memory-cpu", Workload(1, 10 * K, 2, 64, causal=True, **ON_CPU), ["reference"], ["sdpa"]),
    ],
}


def select(patterns: Sequence[str]) -> list[tuple[str, Line]]:
    """The lines whose group or name matches a pattern, each once and with its group, in the order asked for."""
    chosen = {}
    for pattern in patterns:
        matches = {
            line.name: (group, line)
            for group, lines in GROUPS.items()
            for line in lines
            if pattern in ("all", group) or fnmatchcase(line.name, pattern)
        }
        if not matches:
            raise ValueError(f"no line or group matches {pattern!r}; python -m benchmarks --list shows them")
        chosen |= matches
    return list(chosen.values())
