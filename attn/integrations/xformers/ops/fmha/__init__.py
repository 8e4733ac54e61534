"""`xformers.ops.fmha`. The functions are attn's own."""

from attn import (
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
    merge_attentions,
)
from attn.bias import VARLEN_BIASES, AttentionBias, BlockDiagonalMask, LowerTriangularMask
from attn.integrations._absent import absent_from
from attn.integrations.xformers.ops.fmha import (
    attn_bias,
    ck,
    ck_splitk,
    common,
    cutlass,
    cutlass_blackwell,
    dispatch,
    flash,
    flash3,
    merge_training,
    triton_splitk,
)
from attn.integrations.xformers.ops.fmha.common import (
    AttentionBwOpBase,
    AttentionFwOpBase,
    AttentionOp,
    AttentionOpBase,
    Context,
    Gradients,
    Inputs,
)
from attn.integrations.xformers.ops.fmha.dispatch import _get_use_fa3, _set_use_fa3

AttentionMask = AttentionBias

MemoryEfficientAttentionCutlassOp = (cutlass.FwOp, cutlass.BwOp)
MemoryEfficientAttentionCutlassBlackwellOp = (cutlass_blackwell.FwOp, cutlass_blackwell.BwOp)
MemoryEfficientAttentionCutlassFwdFlashBwOp = (cutlass.FwOp, flash.BwOp)
MemoryEfficientAttentionFlashAttentionOp = (flash.FwOp, flash.BwOp)
MemoryEfficientAttentionCkOp = (ck.FwOp, ck.BwOp)
MemoryEfficientAttentionSplitKCkOp = (ck_splitk.FwOp, ck.BwOp)

ALL_FW_OPS = [cutlass.FwOp, flash.FwOp, flash3.FwOp, triton_splitk.FwOp]
ALL_BW_OPS = [cutlass.BwOp, flash.BwOp, flash3.BwOp]

__getattr__ = absent_from(__name__)
