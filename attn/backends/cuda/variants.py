"""What a kernel is compiled for: frozen records whose fields become its constants, and so its cache key."""

import dataclasses
import enum
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

import torch

from attn.backends.cuda import wgmma
from attn.core import dropout
from attn.core.arithmetic import ceil_div
from attn.core.mask import MAX_LENGTH
from attn.core.problem import LONG_SUM
from attn.core.target import SHARED_BYTES
from attn.jit import compiler, structs
from attn.scores import cuda as scores
from attn.scores.expression import MAX_DIMS

_CSRC = Path(__file__).with_name("csrc")
SHARED_LIMIT = SHARED_BYTES[90]
BOOKKEEPING_BYTES = 3 * 1024  # barriers, the tile queue and per-row words; the kernels assert that it is enough
GROUP_ROWS, WARP_ROWS, CHUNK = 64, 16, 64
MOST_SPLITS = 32
HEADS_IN_STEP = 2  # the most that a backward tile may cover for the tail of a causal schedule to stay in L2

_FLOATS = {torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16", torch.float32: "FLOAT32"}
_DTYPES = _FLOATS | {torch.int8: "INT8", torch.float8_e4m3fn: "E4M3", torch.uint8: "INT4"}
DTYPES = tuple(_FLOATS)


class Bias(enum.Enum):
    NO_BIAS = enum.auto()
    TILED_BIAS = enum.auto()  # comes through shared memory, as K does
    GATHERED_BIAS = enum.auto()  # any dtype and strides, read an element at a time
    KEY_BIAS = enum.auto()  # the same for every query


@dataclasses.dataclass(frozen=True)
class Features:
    element: torch.dtype = torch.bfloat16
    head_dim: int = 128
    value_dim: int = 128
    packed: bool = False
    ragged: bool = False
    left_bound: bool = False
    positive_scale: bool = True
    softcap: bool = False
    alibi: bool = False
    bias: Bias = Bias.NO_BIAS
    bias_type: torch.dtype = torch.float32  # unless it is tiled
    second_bias: bool = False  # always gathered
    second_bias_type: torch.dtype = torch.float32
    keep: bool = False  # gathered
    key_keep: bool = False  # the same for every query
    rule: bool = False  # bitmaps: a FunctionMask's, or those made from `keep`
    sparse_grain: int = 0  # the largest power of two, up to 128, that divides both sides of sparse blocks
    top_k: bool = False
    score_mod: scores.Printed | None = None
    dropout: bool = False

    @property
    def listed(self) -> bool:
        """Whether tiles take their blocks from lists."""
        return self.rule or self.sparse_grain > 0

    @property
    def has_key_facts(self) -> bool:
        return self.listed or self.key_keep or self.bias is Bias.KEY_BIAS or self.dropout

    def bits_bytes(self, rows: int, columns: int) -> int:
        """Of a `BlockBits`."""
        return self.listed * (rows * ceil_div(columns, 64) * (8 if self.rule else 0) + 256)

    @property
    def gathers(self) -> bool:
        return self.keep or self.second_bias or self.bias is Bias.GATHERED_BIAS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    FILE: ClassVar[str]

    features: Features
    capability: int = 90  # of the card whose instructions it uses
    timeline: int = 0  # marks that each warp may leave
    splits: bool = False  # several tiles share out the columns of each run of rows
    clustered: bool = False  # two blocks share each tile
    resident_blocks: int = 1  # on each multiprocessor

    @property
    def cluster_size(self) -> int:
        return 2 if self.clustered else 1

    @property
    def threads(self) -> int:
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        raise NotImplementedError

    @property
    def product_widths(self) -> Iterable[int]:
        """Of its `wgmma` instructions."""
        return ()

    def struct(self, name: str) -> structs.Type:
        """As this kernel's source declares it."""
        return _struct(name, self.FILE, tuple(self._array_lengths().items()))

    def _array_lengths(self) -> dict[str, int]:
        printed = self._printed()
        slots = {"TENSOR_SLOTS": max(printed.tensors, 1), "NUMBER_SLOTS": max(printed.numbers, 1)}
        return {"CLUSTER_SIZE": self.cluster_size, "CAPTURED_DIMS": MAX_DIMS if printed.tensors else 1, **slots}

    def _printed(self) -> scores.Printed:
        return self.features.score_mod or scores.printed(None)

    def constants(self) -> dict[str, object]:
        sizes = {"threads": self.threads, "shared_bytes": self.shared_bytes, "params_bytes": self.struct("Params").size}
        printed = self._printed()
        of_function = {"learned_loads": printed.learned_loads, "unit_slope": printed.unit_slope}
        constants = vars(self.features) | vars(self) | sizes | of_function | self._array_lengths()
        del constants["features"]
        return constants | {"score_mod": self.features.score_mod is not None}

    def source(self) -> compiler.Source:
        config = [
            "#pragma once",
            "typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64; typedef long long i64;",
            "#define DEV __device__ __forceinline__",
            '#define UNROLL _Pragma("unroll")',
            f"enum Dtype {{ {', '.join(_DTYPES.values())} }};",
            f"enum Bias {{ {', '.join(Bias.__members__)} }};",
            f"constexpr u32 MIX_1 = {dropout.MIX_1}u, MIX_2 = {dropout.MIX_2}u;",
            f"constexpr int LONG_SUM = {LONG_SUM}, WINDOW = {MAX_LENGTH}, MOST_SPLITS = {MOST_SPLITS};",
            *(f"constexpr auto {name.upper()} = {_literal(value)};" for name, value in self.constants().items()),
        ]
        element = "bf16" if self.features.element is torch.bfloat16 else "f16"
        generated = {"config.cuh": "\n".join(config), "wgmma.cuh": wgmma.header(self.product_widths, element)}
        generated["modify.cuh"] = self._printed().text
        return compiler.Source(self.FILE, _files_of(self.FILE) | generated, compiled_for(self.capability))


def compiled_for(capability: int) -> str:
    """NVRTC's name for it. sm_121 runs sm_120's code, which more releases can make."""
    return {90: "sm_90a", 121: "sm_120"}.get(capability, f"sm_{capability}")


def _literal(value: object) -> str:
    if isinstance(value, torch.dtype):
        return _DTYPES[value]
    return value.name if isinstance(value, Bias) else str(value).lower()


@functools.cache
def shipped_files() -> dict[str, str]:
    return {path.relative_to(_CSRC).as_posix(): path.read_text(encoding="utf-8") for path in _CSRC.rglob("*.cu*")}


def _files_of(main: str) -> dict[str, str]:
    """It, and then the headers that it may include."""
    files, folders = shipped_files(), ("common/", main.partition("/")[0])
    return {main: files[main]} | {
        path: files[path] for path in files if path.startswith(folders) and path.endswith(".cuh")
    }


@functools.cache
def _struct(name: str, main: str, lengths: tuple[tuple[str, int], ...]) -> structs.Type:
    return structs.declared(name, "\n".join(_files_of(main).values()), dict(lengths))


def tile_bytes(rows: int, columns: int) -> int:
    return rows * ceil_div(columns, CHUNK) * CHUNK * 2
