"""The formats of K and V that the CUDA kernels read."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn.backends.cuda import params
from attn.backends.cuda.variants import CHUNK
from attn.core.arithmetic import ceil_div
from attn.core.bound import multiple_of
from attn.core.bound_tensor import row_alignment
from attn.core.problem import Coefficients, Problem
from attn.core.quantized import ENCODINGS

_PLANES = {encoding.dtype: 2 * encoding.per_byte for encoding in ENCODINGS.values()}  # codes in 16 bits


class Coding(NamedTuple):
    """How K or V is stored."""

    format: torch.dtype
    groups: int = 0  # of coefficients for each key; with none, one scale serves a whole head
    coefficient: torch.dtype = torch.float32

    def constants(self, name: str) -> dict[str, object]:
        return {f"{name}_{field}": value for field, value in self._asdict().items()}

    def row_bytes(self, width: int) -> int:
        return 2 * width // _PLANES.get(self.format, 1)

    def box_columns(self, width: int) -> int:
        """The 16-bit words of a row that one load of the decoding kernel takes."""
        return min(1 << self.row_bytes(width).bit_length() - 2, CHUNK)

    def shared_row_bytes(self, width: int) -> int:
        box_bytes = 2 * self.box_columns(width)
        loaded = ceil_div(self.row_bytes(width), box_bytes) * box_bytes
        arrays = 2 if self.format is torch.uint8 else min(self.groups, 1)  # INT4 has shifts too
        return loaded + arrays * max(4, self.groups * self.coefficient.itemsize)


def codings(problem: Problem) -> tuple[Coding | None, Coding | None]:
    """None for a format that no CUDA kernel reads."""
    return _coding(problem.key, problem.key_coefficients), _coding(problem.value, problem.value_coefficients)


def _coding(codes: Tensor, coefficients: Coefficients | None) -> Coding | None:
    if coefficients is None:
        return Coding(codes.dtype)
    scale, shift, small_strides = coefficients
    groups = scale.shape[-1]
    if codes.dtype is torch.uint8:
        if shift is None or {scale.dtype, shift.dtype} != {torch.float16} or groups not in (1, 2, 4, 8):
            return None
    elif groups > 1 or shift is not None:
        return None
    elif not any(params.byte_strides(scale)[:2]):
        return Coding(codes.dtype, coefficient=scale.dtype)
    reachable = small_strides and all(_can_copy(each) for each in (scale, shift) if each is not None)
    return Coding(codes.dtype, groups, scale.dtype) if reachable and codes.shape[-1] % (16 * groups) == 0 else None


def _can_copy(coefficients: Tensor) -> bool:
    """A lone 16-bit coefficient is copied with its neighbour, so it must be in the same half of a word in each row."""
    aligned = row_alignment(coefficients) >= coefficients.shape[-1] * coefficients.itemsize
    return aligned and all(multiple_of(step) % 4 == 0 for step in params.byte_strides(coefficients)[:2])
