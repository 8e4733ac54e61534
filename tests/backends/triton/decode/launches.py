"""Calls of the backend for the compile tests. Their tensors are never read."""

import functools
from typing import NamedTuple
from unittest import mock

import torch

import attn
from attn import QuantizedKV
from attn.bias import SequenceMask
from benchmarks.decode_calls import software_fp8
from tests.backends import triton_compile


class Variant(NamedTuple):
    head_dim: int = 128
    formats: tuple[str, str] | None = None
    groups: int = 0  # for each token; 0 for one scale a layer
    paged: bool = False
    heads_per_kv_head: int = 4
    queries: int = 1
    keys: int = 512
    batch: int = 2
    dtype: torch.dtype = torch.bfloat16


def launch(variant):
    batch, heads = variant.batch, 2 * variant.heads_per_kv_head
    query = torch.zeros(batch, variant.queries, heads, variant.head_dim, dtype=variant.dtype)
    key = torch.empty(batch, variant.keys, 2, variant.head_dim, dtype=variant.dtype)
    where = {"key_lengths": torch.zeros(batch, dtype=torch.int32)}
    if variant.paged:
        key = key.view(-1, 16, 2, variant.head_dim)
        where |= {"block_tables": torch.zeros(batch, variant.keys // 16, dtype=torch.int32), "page_size": 16}
    value = key[..., :512] if variant.head_dim > 512 else torch.empty_like(key)
    if variant.formats:
        how = {"per": "token", "groups": variant.groups} if variant.groups else {"per": "layer"}
        key, value = (QuantizedKV.quantize(*pair, **how) for pair in zip((key, value), variant.formats, strict=True))
    attn.memory_efficient_attention(query, key, value, SequenceMask(causal=True, **where), op="split_k")


def forward_passes(target, variants):
    for variant in variants:
        yield str(variant), lambda variant=variant: launch(variant)


def with_and_without_fp8_hardware(target, variant):
    yield "hardware", lambda: launch(variant)
    yield "software", software_fp8()(lambda: launch(variant))


def decoding(target, longest, batches):
    """Every length for the first batch size, and some for the others."""
    from attn.backends.triton.decode import schedule

    # Thousands of launches share a kernel, which need be inspected only once. This process ends with them.
    triton_compile._resource_usage = functools.cache(triton_compile._resource_usage)

    def grow(batch, lengths):
        with mock.patch.object(schedule, "multiprocessors_of", lambda device: 132):
            for keys in lengths:
                launch(Variant(keys=keys, batch=batch))

    yield "warm-up", lambda: [grow(batch, [longest]) for batch in (batches[0], batches[-1])]
    yield "decoding", lambda: grow(batches[0], range(1, longest + 1))
    for batch in batches[1:]:
        yield "decoding", lambda batch=batch: grow(batch, range(1, longest + 1, 85))
