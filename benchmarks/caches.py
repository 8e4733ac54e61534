"""A serving step described by its sizes, and tensors for it."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attn import QuantizedKV
from benchmarks import hardware


class Batch(NamedTuple):
    lengths: tuple[int, ...]
    queries: tuple[int, ...] | None = None  # None: one each. Peers take only equal counts.
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    latent: int = 0  # if not 0, V is this many of K's features
    sinks: bool = False
    page_size: int = 0  # pages are shuffled
    prefix: int = 0  # keys that all the sequences share, in the first pages
    formats: tuple[str, str] | None = None
    groups: int = 0  # of coefficients for each token; 0 for one scale a layer
    head_major: bool = False  # coefficients lie head by head, as a PagedKVCache keeps groups of them
    invariant: bool = False

    @property
    def query_counts(self) -> tuple[int, ...]:
        return self.queries or (1,) * len(self.lengths)

    @property
    def ragged(self) -> bool:
        """Unless it is, no implementation is given lengths: some take none, and the others are faster without."""
        return bool(self.page_size) or len(set(self.lengths)) > 1

    @property
    def bytes_read(self) -> int:
        """Of K and V, without coefficients."""
        bits = [16, 16] if self.formats is None else [4 if name == "int4" else 8 for name in self.formats]
        keys = sum(self.lengths) - self.prefix * (len(self.lengths) - 1)
        return keys * self.kv_heads * self.head_dim * (bits[0] if self.latent else sum(bits)) // 8


class Caches(NamedTuple):
    batch: Batch
    query: Tensor  # [1, tokens, H, K]
    key: Tensor | QuantizedKV  # [sequences, padding, H, K], or [pages, page size, H, K]
    value: Tensor | QuantizedKV
    lengths: Tensor
    block_tables: Tensor | None
    sinks: Tensor | None

    @property
    def device(self) -> str:
        return self.query.device.type

    @property
    def batched_query(self) -> Tensor:
        """[sequences, queries, H, K]."""
        return self.query[0].unflatten(0, (len(self.batch.lengths), -1))

    def query_starts(self) -> Tensor:
        return self.lengths.new_tensor(list(itertools.accumulate(self.batch.query_counts, initial=0)))

    def sequence(self, number: int) -> list[Tensor]:
        """Its keys and values in float32."""

        def rows(cache: Tensor) -> Tensor:
            own = cache[number] if self.block_tables is None else cache[self.block_tables[number]].flatten(0, 1)
            return own[: self.batch.lengths[number]]

        return [rows(x).float() if isinstance(x, Tensor) else x.map_rows(rows).dequantize() for x in self[2:4]]

    def numbers(self) -> list[Tensor]:
        """K and V in the query's dtype, for a peer that reads no codes."""
        return [x if isinstance(x, Tensor) else x.dequantize(self.query.dtype) for x in (self.key, self.value)]

    def unpaged_numbers(self) -> list[Tensor]:
        return [x if self.block_tables is None else x[self.block_tables].flatten(1, 2) for x in self.numbers()]


class Decoder(NamedTuple):
    call: Callable[[], Tensor]  # its result can be reshaped to [tokens, H, K]
    kernel: str = ""


def make_caches(batch: Batch, device: str = "cuda") -> Caches:
    normal = partial(torch.randn, dtype=hardware.runnable(torch.bfloat16, device), device=device)
    count, shape, tables = len(batch.lengths), (len(batch.lengths), max(batch.lengths)), None
    if batch.page_size:
        shared, own = batch.prefix // batch.page_size, -(-(max(batch.lengths) - batch.prefix) // batch.page_size)
        shape = shared + count * own, batch.page_size
        parts = torch.arange(shared).expand(count, -1), shared + torch.randperm(count * own).view(count, own)
        tables = torch.cat(parts, 1).to(device, torch.int32)
    key = normal(*shape, batch.kv_heads, batch.head_dim)
    value = key[..., : batch.latent] if batch.latent else normal(key.shape)
    if batch.formats:
        quantize = partial(QuantizedKV.quantize, per="token" if batch.groups else "layer", groups=batch.groups or 1)
        key, value = map(quantize, (key, value), batch.formats)
    if batch.head_major:
        key, value = map(_with_head_major_coefficients, (key, value))
    query = normal(1, sum(batch.query_counts), batch.heads, batch.head_dim)
    lengths = torch.tensor(batch.lengths, dtype=torch.int32, device=device)
    return Caches(batch, query, key, value, lengths, tables, normal(batch.heads).float() if batch.sinks else None)


def _with_head_major_coefficients(kv: QuantizedKV) -> QuantizedKV:
    scale, shift = (each.movedim(2, 0).contiguous().movedim(0, 2) for each in (kv.scale, kv.shift))
    return QuantizedKV(kv.codes, kv.format, scale, shift)
