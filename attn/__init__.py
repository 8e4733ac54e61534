"""Memory-efficient attention for PyTorch."""

from attn import bias, cache, distributed
from attn.api.attention import (
    attention_backward,
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
)
from attn.api.explanation import Explanation, explain
from attn.api.merge import merge_attentions
from attn.api.operands import QuantizedOperands
from attn.core import storage as _storage
from attn.core.quantized import QuantizedKV
from attn.integrations._sdpa import scaled_dot_product_attention
from attn.ops import AttentionGradients

__version__ = "0.1.0"

__all__ = [
    "AttentionGradients",
    "Explanation",
    "QuantizedKV",
    "QuantizedOperands",
    "attention_backward",
    "bias",
    "cache",
    "distributed",
    "explain",
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
    "scaled_dot_product_attention",
]

_storage.publish(__name__, AttentionGradients, Explanation, QuantizedKV)
