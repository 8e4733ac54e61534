"""What `.to()` on a bias does to each of its tensors."""

import torch
from torch import Tensor

from attn.bias._checks import MaskError

Device = torch.device | str | int
Destination = Device | torch.dtype | Tensor


def moved(tensor: Tensor, destination: Destination) -> Tensor:
    """A dtype reaches floats alone: a bool mask cast to 0 and 1 would be added to the scores."""
    dtype = destination.dtype if isinstance(destination, Tensor) else destination
    if not isinstance(dtype, torch.dtype):
        return tensor.to(destination)
    if not dtype.is_floating_point:
        raise MaskError(f"to() takes a device or a float dtype, got {dtype}")
    if tensor.is_floating_point():
        return tensor.to(destination)
    return tensor.to(destination.device) if isinstance(destination, Tensor) else tensor
