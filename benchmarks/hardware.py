"""What the card can run. Under `ATTN_TARGET` that is the card which this GPU stands in for."""

import torch

from attn.core.target import Target, target_of
from benchmarks.attempts import Refused

AMPERE, HOPPER = 80, 90


def card(device: str) -> Target:
    return target_of(torch.empty(0, device=device).device)


def stands_in(device: str) -> bool:
    target = card(device)
    return target.platform == "cuda" and divmod(target.capability, 10) != torch.cuda.get_device_capability()


def runnable(dtype: torch.dtype, device: str) -> torch.dtype:
    """Turing has no bfloat16."""
    target = card(device)
    lacking = dtype == torch.bfloat16 and target.platform == "cuda" and target.capability < AMPERE
    return torch.float16 if lacking else dtype


def require_gpu(device: str, least: int = 0) -> None:
    """For a peer that uses the same instructions on every NVIDIA card that it serves."""
    target = card(device)
    if not target.is_gpu:
        raise Refused("needs a GPU")
    if target.platform == "cuda" and target.capability < least:
        raise Refused(f"needs sm_{least} or later, not {target}")


def require_nvidia(device: str, least: int, most: int = 1000) -> None:
    """For a peer with kernels for each generation."""
    target = card(device)
    if not least <= target.capability <= most:
        raise Refused(f"needs an NVIDIA GPU with sm_{least}{' or later' * (most > least)}, not {target}")
    require_own_instructions(device)


def require_own_instructions(device: str) -> None:
    if stands_in(device):
        raise Refused(f"would use instructions that {card(device)} lacks")
