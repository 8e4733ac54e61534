"""The names of xformers' Composable Kernel ops for decoding."""

from attn.integrations.xformers.ops.fmha.common import SplitKOpBase


class FwOp(SplitKOpBase):
    NAME = "ck_splitKF@attn"


FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8, FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = (
    FwOp.get_operator(1 << n) for n in range(8)
)
