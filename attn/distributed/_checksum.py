"""Describes a tensor's values briefly enough for ranks to compare them."""

import torch
from torch import Tensor

_LISTED = 256  # values
_AT_ONCE = 1 << 22  # elements, so that a dense bias needs little scratch
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = 0x5851F42D4C957F2D


def values_of(tensor: Tensor | None) -> object:
    """Waits for the device."""
    if tensor is None:
        return None
    if tensor.numel() <= _LISTED:
        return tensor.flatten().tolist()
    return f"{tensor.dtype} with checksum {_checksum(tensor.detach()) % (1 << 64):016x}"


def _checksum(tensor: Tensor) -> int:
    """The sum of each element's bits times an odd factor for each of its indices. Integers add alike in any order."""
    bits, factors = tensor.resolve_neg().view(_INTEGERS[tensor.itemsize]), []
    for dim, size in enumerate(tensor.shape):
        factor = _mixed(torch.arange(size, device=tensor.device) + (dim + 1 << 32)) | 1
        if tensor.stride(dim) == 0:  # the same sum as if it were filled out
            bits, factor = bits.narrow(dim, 0, 1), factor.sum(0, keepdim=True)
        factors.append(factor.view(-1, *[1] * (tensor.ndim - dim - 1)))
    longest = max(range(bits.ndim), key=bits.size)
    step = max(1, _AT_ONCE * bits.shape[longest] // bits.numel())
    sums = []
    for piece, own in zip(bits.split(step, longest), factors[longest].split(step), strict=True):
        terms = _mixed(piece.long())
        for dim, factor in enumerate(factors):
            terms *= own if dim == longest else factor
        sums.append(terms.sum())
    return int(torch.stack(sums).sum())


def _mixed(numbers: Tensor) -> Tensor:
    numbers = (numbers ^ (numbers >> 32)) * _ODD
    return numbers ^ (numbers >> 29)
