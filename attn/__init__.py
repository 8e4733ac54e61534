"""Memory-efficient attention for PyTorch.

    out = attn.memory_efficient_attention(query, key, value, attn.bias.LowerTriangularMask())

The tensors are [batch, tokens, heads, head dim]. `attn.bias` has the masks, `attn.cache` a paged KV cache, and
`attn.distributed` context parallelism. `scaled_dot_product_attention` and `flex_attention` replace PyTorch's functions
of those names, and `attn.integrations` serves programs written for other libraries. `explain` says which kernels a
call runs on, and `python -m attn` which ones this machine has.
"""

# First, since under `python -m attn run --sdpa` it imports modules of ours, which must not be half imported then.
import torch as _torch  # noqa: F401

from attn import bias, cache, distributed
from attn.api.attention import (
    attention_backward,
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
)
from attn.api.counting import count_backends
from attn.api.explanation import Explanation, explain
from attn.api.merge import merge_attentions
from attn.api.operands import QuantizedOperands
from attn.api.warming import warm_up
from attn.api.weights import attention_weights
from attn.core import storage as _storage
from attn.core.quantized import QuantizedKV
from attn.integrations._flex import flex_attention
from attn.integrations._sdpa import scaled_dot_product_attention
from attn.integrations._switch import sdpa_switch
from attn.ops import AttentionGradients

__version__ = "0.2.0"

__all__ = [
    "AttentionGradients",
    "Explanation",
    "QuantizedKV",
    "QuantizedOperands",
    "attention_backward",
    "attention_weights",
    "bias",
    "cache",
    "count_backends",
    "distributed",
    "explain",
    "flex_attention",
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
    "scaled_dot_product_attention",
    "sdpa_switch",
    "warm_up",
]

_storage.publish(__name__, AttentionGradients, Explanation, QuantizedKV)
