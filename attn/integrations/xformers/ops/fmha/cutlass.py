"""The names of xformers' CUTLASS ops."""

from attn.integrations.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "cutlassF@attn"


class BwOp(AttentionBwOpBase):
    NAME = "cutlassB@attn"
