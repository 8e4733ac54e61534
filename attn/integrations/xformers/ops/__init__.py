"""`xformers.ops`."""

from attn.integrations._absent import absent_from
from attn.integrations.xformers.ops import fmha, tree_attention
from attn.integrations.xformers.ops.fmha import (
    AttentionBias,
    AttentionMask,
    AttentionOp,
    AttentionOpBase,
    LowerTriangularMask,
    MemoryEfficientAttentionCkOp,
    MemoryEfficientAttentionCutlassFwdFlashBwOp,
    MemoryEfficientAttentionCutlassOp,
    MemoryEfficientAttentionFlashAttentionOp,
    MemoryEfficientAttentionSplitKCkOp,
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
)
from attn.integrations.xformers.ops.indexing import index_select_cat, scaled_index_add
from attn.integrations.xformers.ops.rope_padded import rope_padded
from attn.integrations.xformers.ops.unbind import get_stack_strides, stack_or_none, unbind

__getattr__ = absent_from(__name__)
