"""The names of xformers' Composable Kernel ops."""

from attn.integrations.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "ckF@attn"


class BwOp(AttentionBwOpBase):
    NAME = "ckB@attn"
