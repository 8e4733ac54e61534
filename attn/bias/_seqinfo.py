"""Where the sequences of a packed tensor lie: tables on the device, and the host's copies of them."""

import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate, pairwise
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attn.bias import _checks as checks
from attn.bias._checks import MaskError
from attn.bias._moving import Destination, Device, moved
from attn.core.arithmetic import larger, smaller
from attn.core.mask import MAX_LENGTH
from attn.core.torch_private import assert_async, dispatch_mode_count, is_exporting, is_transform_wrapper, version_of

_Info = TypeVar("_Info", bound="_SeqLenInfo")


@dataclass(eq=False)
class _SeqLenInfo:
    """Sequences laid end to end: sequence s owns rows `seqstart[s]` to `seqstart[s + 1]`.

    Kernels read the tensors, which callers may overwrite or replace. The host's copies then go stale, so they
    are used only while `_is_current()`.
    """

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    _TABLES: ClassVar[tuple[str, ...]] = ("seqstart",)

    def __post_init__(self) -> None:
        self._exact = True  # Until an update in place: static buffers then keep their spare rows.
        self._follows_inputs = False
        self._remember(current=True)

    @classmethod
    def from_seqlens(cls, seqlens: Sequence[int], *, device: Device | None = None) -> "_SeqLenInfo":
        seqlens = checks.lengths("seqlens", seqlens)
        return _SeqLenInfo._build(seqlens, device, seqstart=_starts(seqlens))

    def from_seqlens_inplace(self, seqlens: Sequence[int]) -> None:
        """Writes as many new lengths, none above `max_seqlen`, into the same tensor."""
        if len(self._TABLES) > 1:
            raise MaskError(f"from_seqlens_inplace is for sequences laid end to end, not for {type(self).__name__}")
        seqlens = checks.lengths("seqlens", seqlens, len(self.seqstart) - 1, self.max_seqlen)
        self._write("seqstart", _starts(seqlens), seqlens)
        self._exact = False
        self._remember(current=True)

    def intervals(self) -> Iterator[tuple[int, int]]:
        """Each sequence's first row and the row after its last."""
        return pairwise(self._values("seqstart"))

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Cuts [1, total, ...] into one [batch, length, ...] tensor for each of `batch_sizes` (default: all 1)."""
        if is_exporting() and not self._is_current():
            raise MaskError("split would freeze the lengths of a mask that is an input of the exported program")
        rows, spans = self._values("seqstart")[-1], list(self.intervals())
        exact = self._exact and self._is_current("seqstart")
        if x.ndim < 2 or x.shape[0] != 1 or rows < 0 or (x.shape[1] != rows if exact else x.shape[1] < rows):
            raise MaskError(f"the tensor to split must be [1, {rows}, ...], got {list(x.shape)}")
        if is_compiling():
            x = self._unless_changed(x)
        elif not self._is_current():
            self._check_spans(spans, rows)
        sizes = [1] * len(spans) if batch_sizes is None else checks.lengths("batch_sizes", batch_sizes)
        if sum(sizes) != len(spans):
            raise MaskError(f"batch_sizes must add up to the {len(spans)} sequences, got {sizes}")
        groups = [spans[first:last] for first, last in pairwise(_starts(sizes))]
        if any(len({end - start for start, end in group}) > 1 for group in groups):
            raise MaskError(f"batch_sizes {sizes} groups sequences of different lengths")
        return self._cut(x if exact else x[:, :rows], groups)

    def to(self: _Info, device: Destination) -> _Info:
        with torch.inference_mode(False):
            tables = {name: moved(getattr(self, name), device) for name in self._TABLES}
        if all(table is getattr(self, name) for name, table in tables.items()):
            return self
        twin = copy.copy(self)
        vars(twin).update(tables, _follows_inputs=False)
        twin._remember(self._is_current())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return {**state, "exact": self._exact, "follows_inputs": self._follows_inputs, "current": self._is_current()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({field.name: state[field.name] for field in fields(self)})
        self._exact, self._follows_inputs = state["exact"], state["follows_inputs"]
        self._remember(state["current"])

    @classmethod
    def _build(cls: type[_Info], seqlens: list[int], device: Device | None, **values: Any) -> _Info:
        """Takes each table as a list, and any other field as it is."""
        home = _default_device() if device is None else device
        for name in cls._TABLES:
            values[f"{name}_py"] = values[name]
            # An inference tensor neither counts its writes nor can be saved for a backward pass.
            with torch.inference_mode(False):
                values[name] = torch.tensor(values[name], dtype=torch.int32, device=home)
        shortest, longest = _extremes(seqlens or [0])
        info = cls(max_seqlen=longest, min_seqlen=shortest, **values)
        info._follows_inputs = device is None
        return info

    def _cut(self, x: Tensor, groups: list[list[tuple[int, int]]]) -> list[Tensor]:
        shapes = [(len(group), group[0][1] - group[0][0] if group else 0) for group in groups]
        pieces = x[0].split([batch * length for batch, length in shapes]) if shapes else ()
        return [piece.unflatten(0, shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def _check_spans(self, spans: list[tuple[int, int]], rows: int) -> None:
        first = spans[0][0] if spans and len(self._TABLES) == 1 else 0
        room = getattr(self, "padding", rows)
        if first != 0 or not all(0 <= start <= end <= min(rows, start + room) for start, end in spans):
            raise MaskError(f"the mask's tables now give the spans {spans}, which cannot describe {rows} rows")

    def _unless_changed(self, x: Tensor) -> Tensor:
        """Compiled code cuts by the host's copies and cannot count writes, so it compares them on the device."""
        tables = torch.cat([getattr(self, name) for name in self._TABLES])
        copies = torch.tensor([value for name in self._TABLES for value in self._values(name)], device="cpu")
        same = (tables == copies.to(tables.device, non_blocking=True)).all()
        if x.is_floating_point() and not same.is_cpu and same.device == x.device:
            return x.where(same, torch.nan)
        assert_async(same, "compiled code cannot split by lengths written to a tensor: use from_seqlens_inplace")
        return x

    def _values(self, name: str) -> list[int]:
        """What the named table holds. This waits for the device if a caller has written to it."""
        table = getattr(self, name)
        if is_compiling() or table.is_meta or self._is_current(name):
            return getattr(self, f"{name}_py")
        return table.tolist()

    def _write(self, name: str, values: list[int], seqlens: list[int]) -> None:
        getattr(self, name).copy_(torch.tensor(values, dtype=torch.int32, device="cpu"), non_blocking=True)
        setattr(self, f"{name}_py", values)
        self.min_seqlen = min(seqlens, default=0)

    def _remember(self, current: bool) -> None:
        """Notes which tensors the host's copies describe, and how often each has been written."""
        tables = [checks.table(name, getattr(self, name), None) for name in self._TABLES]
        # An int of its own: to read the list, compiled code would guard on its length.
        self._rows = self.seqstart_py[-1]
        self._stamps: list[tuple[Tensor, int, Any]] | None = None
        if is_compiling():
            self._stamps = [(table, 0, None) for table in tables] if current else None
        elif current and not any(table.is_inference() for table in tables):
            self._stamps = [(table, version_of(table), _storage_of(table)) for table in tables]

    def _is_current(self, only: str | None = None) -> bool:
        """Whether no caller has replaced or written any table, or `only` that one."""
        return self._stamps is not None and all(
            getattr(self, name) is stamp[0] and (is_compiling() or self._is_unwritten(name, *stamp))
            for name, stamp in zip(self._TABLES, self._stamps, strict=True)
            if only in (None, name)
        )

    def _is_unwritten(self, name: str, table: Tensor, version: int, storage: Any) -> bool:
        """`.data` and NumPy write without counting, which only a CPU can afford to find out."""
        if version_of(table) != version or (storage is not None and _storage_of(table) is not storage):
            return False
        if _storage_of(table) is None or not table.is_cpu or dispatch_mode_count():
            return True
        return table.tolist() == list(getattr(self, f"{name}_py"))

    def _check_rows(self, name: str, rows: int, spare_allowed: bool = False) -> None:
        if is_exporting():
            return
        fault = rows < self._rows if spare_allowed or not self._exact else rows != self._rows
        if checks.is_violated(fault) and self._is_current("seqstart"):
            raise MaskError(f"attn_bias covers {self._rows} rows of {name}, but {name} has {rows}")

    def _table(self, name: str, device: torch.device | None, entries: int | None = None) -> Tensor:
        """The named tensor, checked for a call on `device`."""
        table = getattr(self, name)
        if self._follows_inputs and device is not None and isinstance(table, Tensor) and table.device != device:
            # No copy is kept, so none goes stale. Only a copy to the CPU waits for the GPU, and the list spares it.
            if device.type == "cpu" and not is_compiling() and self._is_current(name):
                table = torch.tensor(getattr(self, f"{name}_py"), dtype=torch.int32, device=device)
            else:
                table = table.to(device, non_blocking=device.type == "cuda")
        return checks.table(name, table, device, entries)


@dataclass(eq=False)
class _SpacedSeqInfo(_SeqLenInfo):
    """Sequences with unused rows between them, each with a length of its own."""

    seqlen: Tensor
    seqlen_py: list[int]

    _TABLES: ClassVar[tuple[str, ...]] = ("seqstart", "seqlen")

    def intervals(self) -> Iterator[tuple[int, int]]:
        spans = zip(self._values("seqstart"), self._values("seqlen"), strict=False)
        return ((start, start + length) for start, length in spans)

    def _cut(self, x: Tensor, groups: list[list[tuple[int, int]]]) -> list[Tensor]:
        return [torch.cat([x[:, start:end] for start, end in group]) if group else x[:0, :0] for group in groups]


@dataclass(eq=False)
class _PaddedSeqLenInfo(_SpacedSeqInfo):
    """Sequence s owns the first `seqlen[s]` of `padding` rows."""

    padding: int

    @classmethod
    def from_seqlens_padded(
        cls, seqlens: Sequence[int], padding: int, *, device: Device | None = None
    ) -> "_PaddedSeqLenInfo":
        padding = checks.integer("kv_padding", padding, 0, MAX_LENGTH)
        seqlens = checks.lengths(f"kv_seqlen (with room for {padding} keys)", seqlens, most=padding)
        return cls._build(seqlens, device, seqstart=_starts([padding] * len(seqlens)), seqlen=seqlens, padding=padding)

    def from_seqlens_padded_inplace(self, seqlens: Sequence[int]) -> None:
        """Writes as many new lengths, none above `max_seqlen`, into the same tensor."""
        seqlens = checks.lengths("seqlens", seqlens, len(self.seqlen), min(self.max_seqlen, self.padding))
        current = self._is_current("seqstart")
        self._write("seqlen", seqlens, seqlens)
        self._remember(current)


@dataclass(eq=False)
class _GappySeqInfo(_SpacedSeqInfo):
    """Sequence s owns `seqlen[s]` rows from `seqstart[s]`. If `paged`, `seqlen[s]` is its end instead."""

    paged: bool = False

    @classmethod
    def from_seqlens_gappy(
        cls, seqstarts: Sequence[int], seqlens: Sequence[int], paged: bool, *, device: Device | None = None
    ) -> "_GappySeqInfo":
        """Takes one start per sequence and then, unless `paged`, the number of rows."""
        seqlens, starts = checks.lengths("kv_seqlen", seqlens), checks.lengths("kv_seqstarts", seqstarts)
        expected = len(seqlens) + (not paged)
        if len(starts) != expected:
            raise MaskError(
                f"kv_seqstarts must have {expected} entries for {len(seqlens)} sequences, got {len(starts)}"
            )
        ends = [start + length for start, length in zip(starts, seqlens, strict=False)]
        if paged:
            return cls._build(seqlens, device, seqstart=[*starts, -1], seqlen=ends, paged=True)
        checks.lengths("kv_seqstarts + kv_seqlen (the last start is the number of keys)", ends, most=starts[-1])
        return cls._build(seqlens, device, seqstart=starts, seqlen=seqlens)

    def intervals(self) -> Iterator[tuple[int, int]]:
        if self.paged:
            return zip(self._values("seqstart"), self._values("seqlen"), strict=False)
        return super().intervals()


def _extremes(seqlens: list[int]) -> tuple[int, int]:
    if not is_compiling():
        return min(seqlens), max(seqlens)
    # These do not compare symbolic lengths, so one graph serves them all.
    return functools.reduce(smaller, seqlens), functools.reduce(larger, seqlens)


def _storage_of(table: Tensor) -> Any:
    plain = type(table) is Tensor and not is_transform_wrapper(table)
    return table.untyped_storage() if plain else None


def _default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _starts(seqlens: list[int]) -> list[int]:
    starts = [0, *accumulate(seqlens)]
    checks.integer("the total length", starts[-1], 0, 2**31 - 1)
    return starts
