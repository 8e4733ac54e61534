"""The KV cache of an inference server: paging, quantization, RoPE and speculative decoding.

`PagedKVCache` allocates, shares and frees pages. `write_kv` and `rope_padded` fill a cache that you manage yourself.
`tree_attention` checks a tree of draft tokens against a cache.
"""

# `_write` makes a `_job.Job`, which `_run` checks and prepares once for each key, for `_kernel` or its twin `_torch`.
# `_paged` joins the bookkeeping of `_pages`, the memory of `_layers` and `_store`, and the device tables of `_tables`.
# A write that only a GPU finds impossible is raised later, by `attn.core.lost_writes`.

from attn.cache._paged import PagedKVCache
from attn.cache._pages import OutOfPages
from attn.cache._rope import Rope
from attn.cache._rope_padded import rope_padded
from attn.cache._step import Step
from attn.cache._store import Quantization
from attn.cache._tree_attention import tree_attention
from attn.cache._write import write_kv
from attn.cache.tree import TreeAttnMetadata
from attn.core import storage as _storage

__all__ = [
    "OutOfPages",
    "PagedKVCache",
    "Quantization",
    "Rope",
    "Step",
    "TreeAttnMetadata",
    "rope_padded",
    "tree_attention",
    "write_kv",
]

_storage.publish(__name__, OutOfPages, Quantization, Rope, TreeAttnMetadata)
