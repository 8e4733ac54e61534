"""The names of xformers' FlashAttention-2 ops."""

from attn.integrations.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "fa2F@attn"


class BwOp(AttentionBwOpBase):
    NAME = "fa2B@attn"
