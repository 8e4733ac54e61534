"""The names of xformers' FlashAttention-3 ops."""

from attn.integrations.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "fa3F@attn"


class BwOp(AttentionBwOpBase):
    NAME = "fa3B@attn"


class FwOp_KVSplit(FwOp):
    NAME = "fa3F_splitKV@attn"
