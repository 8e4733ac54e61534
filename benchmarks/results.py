"""A run's rows and the machine that gave them, kept as JSON."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import sys
import typing
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

import torch

from benchmarks.installed import folder
from benchmarks.records import Figure, Row

PACKAGES = ("attn", "triton", "transformers", "fa3-fwd", "flash-attn-4", "sgl-flash-mla", "xformers")


@dataclass
class Results:
    machine: dict[str, object]
    seconds: dict[str, float] = field(default_factory=dict)  # spent on each finished line, set-up included
    restarts: int = 0
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".draft")  # so that a run killed here keeps its earlier lines
        draft.write_text(json.dumps(dataclasses.asdict(self), indent=1))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            results = cls(**json.loads(path.read_text()))
            results.rows = [_row(number, fields) for number, fields in enumerate(results.rows, 1)]
            _check_fields(results)
        except (OSError, ValueError, TypeError) as error:
            raise ValueError(f"cannot read results from {path}: {error}") from error
        return results


def _row(number: int, fields: dict) -> Row:
    try:
        row = Row(**fields)
        row.ours, row.peers = Figure(**row.ours), {name: Figure(**figure) for name, figure in dict(row.peers).items()}
        for record in (row, row.ours, *row.peers.values()):
            _check_fields(record)
    except (ValueError, TypeError) as error:
        raise ValueError(f"row {number}: {error}") from error
    return row


def _check_fields(record: object) -> None:
    for each in dataclasses.fields(record):
        if not _is_a(value := getattr(record, each.name), each.type):
            raise ValueError(f"{each.name} cannot be {value!r}")


def _is_a(value: object, kind: typing.Any) -> bool:
    container, arguments = typing.get_origin(kind), typing.get_args(kind)
    if container is dict:
        return isinstance(value, dict) and all(_is_a(item, arguments[1]) for item in value.values())
    if container is list:
        return isinstance(value, list)
    return isinstance(value, kind) or (isinstance(value, int) and isinstance(0.0, kind))


def describe_machine() -> dict[str, object]:
    machine = {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "ATTN_TARGET": os.environ.get("ATTN_TARGET") or None,
        "cpu": f"{platform.machine()}, {torch.get_num_threads()} threads",
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "cudnn": torch.backends.cudnn.version(),
    }
    for package in PACKAGES:
        found = importlib.metadata.distributions(name=package, path=[*sys.path, str(folder())])
        machine[package] = next((each.version for each in found), None)
    return {name: value for name, value in machine.items() if value is not None}
