"""The names of xformers' Blackwell ops."""

from attn.integrations.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "cutlassF-blackwell@attn"


class BwOp(AttentionBwOpBase):
    NAME = "cutlassB-blackwell@attn"
