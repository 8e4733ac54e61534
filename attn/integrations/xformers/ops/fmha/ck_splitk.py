"""The name of xformers' Composable Kernel op for decoding."""

from attn.integrations.xformers.ops.fmha.common import AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "ck_splitKF@attn"
