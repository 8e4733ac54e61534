"""Calls of the backend for the compile tests. Their tensors are never read."""

from typing import NamedTuple

import torch

from attn.backends.triton.tiled import TILED
from attn.core.dropout import Dropout
from attn.core.mask import MaskSpec
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem
from tests.backends.triton_compile import run_on


class Variant(NamedTuple):
    head_dim: int
    dtype: torch.dtype = torch.bfloat16
    features: str = ""  # any of: unaligned gqa packed paged bias bias32 keep scores dropout
    length: int = 256
    batch: int = 2
    heads: int = 4
    band: dict | None = None  # fields of MaskSpec; causal if None
    value_dim: int = 0  # if not `head_dim`

    def __str__(self):
        dims = f"{self.head_dim}/{self.value_dim}" if self.value_dim else self.head_dim
        return f"{dims} {str(self.dtype).removeprefix('torch.')} {self.features}".strip()


def passes(variant, device="cpu"):
    """The arguments of a forward pass and of its backward pass."""
    features, length, heads = variant.features.split(), variant.length, variant.heads
    sequences = variant.batch
    batch = 1 if "packed" in features else sequences

    def new(*shape, dtype=variant.dtype):
        return torch.empty(shape, dtype=dtype, device=device)

    def per_row():
        return new(batch, 1, heads, length, dtype=torch.float32)

    mask, extras = {"right": 0} if variant.band is None else dict(variant.band), {}
    query = new(batch, length, 1, heads, variant.head_dim)
    key = new(batch, length, 1, heads // 2 if "gqa" in features else heads, variant.head_dim)
    if "unaligned" in features:
        query, key = (new(*tensor.shape[:-1], variant.head_dim + 3)[..., 3:] for tensor in (query, key))
    if "packed" in features:
        starts = new(sequences + 1, dtype=torch.int32)
        mask |= {"q_starts": starts, "k_starts": starts, "k_cumulative": True}
    if "paged" in features:
        key = key.view(-1, 16, *key.shape[2:])
        mask |= {"block_tables": new(sequences, length // 16, dtype=torch.int32), "page_size": 16}
    if "bias" in features or "bias32" in features:
        mask["bias"] = new(1, 1, heads, length, length, dtype=variant.dtype if "bias" in features else torch.float32)
    if "keep" in features:
        mask["keep"] = new(batch, 1, 1, length, length, dtype=torch.bool)
    if "scores" in features:
        mask |= {"slopes": new(sequences, heads, dtype=torch.float32), "offsets": new(sequences, dtype=torch.int32)}
        extras |= {"softcap": 30.0, "sinks": new(heads, dtype=torch.float32)}
    if "dropout" in features:
        extras["dropout"] = Dropout(0.1, new(dtype=torch.int64))

    value = key.new_empty_strided(key.shape, key.stride())
    if variant.value_dim:
        spare = 3 * ("unaligned" in features)
        value = new(*key.shape[:-1], variant.value_dim + spare)[..., spare:]
    out = new(*query.shape[:-1], value.shape[-1])
    problem = Problem(query, key, value, MaskSpec(**mask), variant.head_dim**-0.5, **extras)
    biased = "bias" in mask
    outputs = Outputs(out, per_row(), per_row() if biased else None)
    dbias = torch.empty_like(mask["bias"]) if biased else None
    gradients = Gradients(*map(torch.empty_like, problem[:3]), per_row(), dbias)
    return problem, outputs, OutputGradients(torch.empty_like(out)), gradients


def both_passes(target, variants):
    for variant in variants:
        arguments = passes(variant)
        yield str(variant), lambda arguments=arguments: run_on(TILED, *arguments[:2])
        yield str(variant), lambda arguments=arguments: run_on(TILED, *arguments)
