"""Calls of the backend for the compile tests. Their tensors are never read."""

from typing import NamedTuple

import torch

from attn import QuantizedKV
from attn.api.arguments import make_call
from attn.backends import split_k
from attn.bias import SequenceMask
from attn.ops import layout, passes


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
    key = torch.zeros(batch, variant.keys, 2, variant.head_dim, dtype=variant.dtype)
    where = {"key_lengths": torch.zeros(batch, dtype=torch.int32)}
    if variant.paged:
        key = key.view(-1, 16, 2, variant.head_dim)
        where |= {"block_tables": torch.zeros(batch, variant.keys // 16, dtype=torch.int32), "page_size": 16}
    value = key[..., :512] if variant.head_dim > 512 else key.clone()
    if variant.formats:
        how = {"per": "token", "groups": variant.groups} if variant.groups else {"per": "layer"}
        key, value = (QuantizedKV.quantize(*pair, **how) for pair in zip((key, value), variant.formats, strict=True))
    call = make_call(query, key, value, SequenceMask(causal=True, **where), 0.0, None, None, None, None, None, False)
    split_k.forward(layout.forward_problem(call), layout.as_outputs(passes.empty_outputs(call)))


def forward_passes(target, variants):
    for variant in variants:
        yield str(variant), lambda variant=variant: launch(variant)
