"""`Case`: a plain description of one attention call."""

import dataclasses
import itertools
import math
import os
from typing import NamedTuple

import torch

from attn.core.target import target_named, target_of
from tests.harness.formulas import LEARNED, captured_by

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
# With no GPU to stand in for that card, its CUDA kernels run in tests/emulator.
EMULATED = None if GPU else os.environ.get("ATTN_TARGET")
TARGET = target_named(EMULATED) if EMULATED else target_of(DEVICE)
HALF = torch.float16 if 0 < TARGET.capability < 80 else torch.bfloat16
CACHES = ("padded", "gappy", "overlapping", "paged", "paged_gappy", "shared_pages")
LAYOUTS = ("BMHK", "BMK", "BMGHK", "expanded")
STRIDES = ("contiguous", "transposed", "fused", "every_other", "unaligned")


class Sequence(NamedTuple):
    """Query i of each batch element in `batch` is row `rows[i]`. Key j is row `slots[j]` of K and V."""

    numbers: slice  # its place in tables with an entry a sequence
    batch: slice
    rows: range
    columns: range  # how a tensor bias and dropout number its keys
    slots: list[int]


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    # A tuple of query lengths packs the sequences into one batch element. A tuple of key lengths alone gives
    # each batch element its own. `keys` defaults to `queries`.
    queries: int | tuple[int, ...] = 40
    keys: int | tuple[int, ...] | None = None
    batch: int = 1
    heads: int = 2
    kv_heads: int | None = None
    head_dim: int = 64
    value_dim: int | None = None
    dtype: torch.dtype = HALF

    # Query i sees key j when i + o - left <= j <= i + o + right, where o = offset + (0 if top_left else nk - nq).
    left: int | None = None
    right: int | None = None
    top_left: bool = False
    offset: int | tuple[int, ...] = 0
    cache: str | None = None  # one of CACHES: where keys lie, with NaN between them. None: end to end, or from row 0
    page_size: int = 16

    rule: str | None = None  # a FunctionMask's, as in `formulas`
    score_mod: str | None = None
    blocks: str | None = None  # a BlockSparseMask's dimensions, as for a bias
    block_size: tuple[int, int] = (64, 64)

    # The dimensions of "bhqk" that the tensor has in full; it is broadcast along the others.
    bias: str | None = None
    keep: str | None = None
    bias_dtype: torch.dtype | None = None
    alibi: bool = False
    softcap: float | None = None
    sinks: bool = False
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None

    layout: str = "BMHK"  # "BMGHK" has two groups; "expanded" has one for each KV head, with stride 0 inside it
    strides: str = "contiguous"
    gradients: tuple[str, ...] = ("query", "key", "value", "bias", "sinks", *LEARNED)
    lse_gradient: bool = False
    seed: int = 0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def __repr__(self):
        changed = [field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        return f"Case({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def packed(self):
        return isinstance(self.queries, tuple)

    @property
    def paged(self):
        return self.cache in ("paged", "paged_gappy", "shared_pages")

    @property
    def ragged(self):
        return self.packed or isinstance(self.keys, tuple) or isinstance(self.offset, tuple) or self.cache is not None

    @property
    def q_lengths(self):
        return list(self.queries) if self.packed else [self.queries] * self.batch

    @property
    def k_lengths(self):
        if self.keys is None:
            return self.q_lengths
        return list(self.keys) if isinstance(self.keys, tuple) else [self.keys] * len(self.q_lengths)

    @property
    def longest(self):
        """The queries and the keys that rules, blocks and captured tensors cover."""
        return max([1, *self.q_lengths]), max([1, *self.k_lengths])

    @property
    def offsets(self):
        return list(self.offset) if isinstance(self.offset, tuple) else [self.offset] * len(self.q_lengths)

    @property
    def padding(self):
        """The slots that a padded or paged cache sets aside for a sequence."""
        return (max(self.k_lengths) + 8) // self.page_size * self.page_size + self.page_size

    @property
    def k_starts(self):
        lengths = self.k_lengths
        numbers = range(len(lengths))
        if self.cache in ("overlapping", "paged_gappy"):
            return [(3 * number + 2) % 8 for number in numbers]
        if self.cache == "gappy" and not self.packed:
            return [self.padding - length for length in lengths]  # padded on the left
        if self.cache == "gappy":
            return [sum(lengths[number + 1 :]) + 5 * (len(lengths) - number) for number in numbers]  # last first
        if self.paged or not self.packed:
            return [0] * len(lengths)
        if self.cache == "padded":
            return [number * self.padding for number in numbers]
        return list(itertools.accumulate(lengths[:-1], initial=0))

    @property
    def block_tables(self):
        """Shuffled pages. One page of the cache is in no table."""
        count, pages = len(self.q_lengths), self.padding // self.page_size
        order = torch.randperm(count * pages + 1, generator=torch.Generator().manual_seed(self.seed))
        tables = order[:-1].view(count, pages).int()
        if self.cache == "shared_pages":
            tables[:, : (pages + 1) // 2] = tables[0, : (pages + 1) // 2].clone()
        return tables

    @property
    def query_shape(self):
        return (1, sum(self.queries)) if self.packed else (self.batch, self.queries)

    @property
    def key_shape(self):
        if not self.ragged:
            return self.batch, self.queries if self.keys is None else self.keys
        count, lengths = len(self.q_lengths), self.k_lengths
        if self.paged:
            return 1, count * self.padding + self.page_size
        if not self.packed:
            return self.batch, self.padding if self.cache else max(lengths)
        if self.cache == "padded":
            return 1, count * self.padding
        return 1, max(map(sum, zip(self.k_starts, lengths, strict=True))) + (3 if self.cache else 0)

    @property
    def columns(self):
        return self.padding if self.paged else self.key_shape[1]

    @property
    def sequences(self):
        if not self.ragged:
            everything, keys = slice(0, self.batch), range(self.columns)
            return [Sequence(everything, everything, range(self.queries), keys, list(keys))]
        found, first_row = [], 0
        tables = self.block_tables.tolist() if self.paged else None
        for number, (nq, start, nk) in enumerate(zip(self.q_lengths, self.k_starts, self.k_lengths, strict=True)):
            own, columns = slice(number, number + 1), range(start, start + nk)
            slots = list(columns)
            if tables:
                slots = [tables[number][c // self.page_size] * self.page_size + c % self.page_size for c in columns]
            batch = slice(0, 1) if self.packed else own
            found.append(Sequence(own, batch, range(first_row, first_row + nq), columns, slots))
            first_row += nq if self.packed else 0
        return found


@dataclasses.dataclass
class Inputs:
    """A case's tensors, contiguous and with one dimension of heads. Tests may edit them."""

    query: torch.Tensor  # [B, Mq, H, K]
    key: torch.Tensor
    value: torch.Tensor
    dout: torch.Tensor
    dlse: torch.Tensor | None  # [B, H, Mq]
    bias: torch.Tensor | None  # [B, H, Mq, columns], each full or 1
    keep: torch.Tensor | None
    slopes: torch.Tensor | None  # [H], or [sequences, H]
    sinks: torch.Tensor | None
    block_tables: torch.Tensor | None
    blocks: torch.Tensor | None = None  # [sequences, H, query blocks, key blocks], each full or 1
    captured: dict | None = None

    @property
    def differentiable(self):
        tensors = {name: getattr(self, name) for name in ("query", "key", "value", "bias", "sinks")}
        tensors |= {name: tensor for name, tensor in (self.captured or {}).items() if name in LEARNED}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def make_inputs(case, device=DEVICE, blank=False):
    """Standard normal values, with NaN in the slots that no sequence owns. Blank inputs have shapes alone."""
    generator = torch.Generator(device).manual_seed(case.seed)
    kv_heads, value_dim = case.kv_heads or case.heads, case.value_dim or case.head_dim
    batch, rows = case.query_shape
    lse_dtype = torch.promote_types(case.dtype, torch.float32)

    def normal(*shape, dtype=case.dtype):
        if blank:
            return torch.empty(shape, device=device, dtype=dtype)
        return torch.randn(shape, generator=generator, device=device, dtype=lse_dtype).to(dtype)

    def dense(full_dimensions, dtype, shape=(batch, case.heads, rows, case.columns)):
        sizes = zip("bhqk", shape, strict=True)
        return normal(*(size if letter in full_dimensions else 1 for letter, size in sizes), dtype=dtype)

    inputs = Inputs(
        query=normal(batch, rows, case.heads, case.head_dim),
        key=normal(*case.key_shape, kv_heads, case.head_dim),
        value=normal(*case.key_shape, kv_heads, value_dim),
        dout=normal(batch, rows, case.heads, value_dim),
        dlse=normal(batch, case.heads, rows, dtype=lse_dtype) if case.lse_gradient else None,
        bias=None if case.bias is None else dense(case.bias, case.bias_dtype or case.dtype),
        keep=None if case.keep is None else dense(case.keep, lse_dtype) > -0.5,
        slopes=2 ** -torch.linspace(2, 8, case.heads, device=device) if case.alibi else None,
        sinks=normal(case.heads, dtype=lse_dtype) + 2 if case.sinks else None,
        block_tables=case.block_tables.to(device) if case.paged else None,
        captured=captured_by(case, device),
    )
    if case.blocks is not None:
        counts = (math.ceil(length / size) for length, size in zip(case.longest, case.block_size, strict=True))
        inputs.blocks = dense(case.blocks, lse_dtype, (len(case.q_lengths), case.heads, *counts)) > 0
    if case.ragged and not blank:
        fill_unused_slots(case, inputs, torch.nan)
    return inputs


def fill_unused_slots(case, inputs, garbage):
    unused = torch.ones(case.key_shape, dtype=torch.bool)
    for sequence in case.sequences:
        unused[slice(0, 1) if case.paged else sequence.batch, sequence.slots] = False
    for cache in (inputs.key, inputs.value):
        cache.masked_fill_(unused.to(cache.device)[:, :, None, None], garbage)
