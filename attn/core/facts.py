"""`Facts`: all that the choice of a backend may depend on. Hashable, so that choices can be cached."""

from typing import NamedTuple

import torch

from attn.core.target import Target

FEW_KEYS = 256  # too few to share among multiprocessors


class Facts(NamedTuple):
    target: Target
    dtype: torch.dtype
    out_dtype: torch.dtype
    head_dim: int
    value_dim: int
    queries: int  # the bound on a sequence's queries, rounded up to a power of two
    heads_per_kv_head: int
    # Q, K, V and the output have last stride 1, and addresses and other strides that are multiples of 16 bytes.
    aligned: bool

    banded: bool = False
    packed: bool = False
    ragged_keys: bool = False
    key_starts: bool = False
    keys_overlap: bool = False
    page_size: int = 0
    bias_dtype: torch.dtype | None = None
    keep: bool = False
    alibi: bool = False
    softcap: bool = False
    sinks: bool = False
    dropout: bool = False

    needs_gradient: bool = False
    needs_bias_gradient: bool = False
    deterministic: bool = False
    quantized: bool = False  # K or V holds codes
    cached: bool = False  # keys lie in pages, or have lengths of their own
    batch_invariant: bool = False
    many_keys: bool = False  # a sequence may have more than FEW_KEYS
    precision: str | None = None  # asks for 8-bit products
