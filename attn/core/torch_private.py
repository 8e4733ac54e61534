"""Every private name of torch that attn relies on. Each has a test."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

are_transforms_active = torch._C._are_functorch_transforms_active
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_deterministic = torch._C._get_deterministic_algorithms
is_zero_tensor = Tensor._is_zerotensor

# A build without a GPU lacks these two.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda _: torch.cuda.current_stream().cuda_stream)


def is_watched() -> bool:
    """Whether a compiler, mode or transform needs to see a pass as an op."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def is_exporting() -> bool:
    # Under torch 2.11's compiler the public function is always true; the flag behind it is right.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
