"""xformers' ops for decoding, which also read keys and values that are quantized into int32 words."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attn import QuantizedKV
from attn.api.arguments import KV, Bias
from attn.integrations.xformers.ops.fmha.common import Inputs, SplitKOpBase


@dataclass
class InputsFp8(Inputs):
    """`key` and `value` hold four e4m3 codes in each word, and the extra tensors one coefficient word for each row."""

    k_fp8_scale_shift: Tensor | None = None
    v_fp8_scale_shift: Tensor | None = None

    def _arguments(self) -> tuple[Tensor, KV, KV, Bias, float, float | None]:
        if self.k_fp8_scale_shift is None and self.v_fp8_scale_shift is None:
            return super()._arguments()
        if self.k_fp8_scale_shift is None or self.v_fp8_scale_shift is None:
            raise ValueError("k_fp8_scale_shift and v_fp8_scale_shift go together, but one is None")
        key = QuantizedKV.from_fp8_words(self.key, self.k_fp8_scale_shift)
        value = QuantizedKV.from_fp8_words(self.value, self.v_fp8_scale_shift)
        return self.query, key, value, self.attn_bias, self.p, self.scale


class FwOp(SplitKOpBase):
    """Subclass it and set `NUM_GROUPS` for INT4 rows with several groups."""

    NAME = "triton_splitKF@attn"

    @classmethod
    def _output_dtype(cls, inp: Inputs) -> torch.dtype | None:
        if inp.output_dtype is None and inp.is_partial:
            return torch.promote_types(inp.query.dtype, torch.float32)
        return inp.output_dtype


FwOp_Map = {splits: FwOp.get_operator(splits) for splits in (1, 2, 4, 8, 16, 32, 48, 64, 72, 80, 96, 112, 128)}
FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8, FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = (FwOp_Map[1 << n] for n in range(8))
