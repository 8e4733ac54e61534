"""The machine that a call runs on, or that `explain` asks about."""

import functools
import os
import re
from typing import NamedTuple

import torch

INTERPRETER_MULTIPROCESSORS = 2  # the fewest among which work is shared
# The most shared memory that a block may have, by compute capability.
SHARED_BYTES = {
    capability: kilobytes * 1024
    for kilobytes, capabilities in {64: (75,), 163: (80, 87), 99: (86, 89, 120, 121), 227: (90, 100, 103, 110)}.items()
    for capability in capabilities
}
_ON_MMA_SYNC = (75, 80, 86, 87, 89)  # whose instructions every later card has


class Target(NamedTuple):
    platform: str  # "cuda", "rocm", or torch's name for another device type
    arch: str = ""  # "sm_90", "gfx942"
    here: bool = True  # False for another machine, which is taken to have its packages installed

    @property
    def is_gpu(self) -> bool:
        return self.platform in ("cuda", "rocm")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90. Otherwise 0."""
        return int(self.arch.removeprefix("sm_")) if self.platform == "cuda" else 0

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel may start while the one before it ends: programmatic dependent launch."""
        return self.capability >= 90

    def __str__(self) -> str:
        return self.arch or self.platform


@functools.cache
def target_of(device: torch.device) -> Target:
    """The device's own hardware, unless ATTN_TARGET names an NVIDIA card for it to stand in for."""
    own, name = hardware_of(device), os.environ.get("ATTN_TARGET")
    if not name or not own.is_gpu:
        return own
    runnable = [own.arch] if own.platform == "cuda" else []
    room = SHARED_BYTES.get(own.capability, 0)
    runnable += [f"sm_{each}" for each in _ON_MMA_SYNC if each < own.capability and SHARED_BYTES[each] <= room]
    if name not in runnable:
        choices = f"It can run {', '.join(runnable)}" if runnable else "Only NVIDIA GPUs stand in for others"
        raise ValueError(f"ATTN_TARGET is {name!r}, which this {own} GPU cannot run. {choices}.")
    return Target("cuda", name)


@functools.cache
def hardware_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(device.type)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target("rocm", properties.gcnArchName.split(":")[0])
    return Target("cuda", f"sm_{properties.major}{properties.minor}")


@functools.cache
def multiprocessors_of(device: torch.device) -> int:
    if device.type != "cuda":  # or a machine that `explain` only asks about
        return INTERPRETER_MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def target_named(name: str) -> Target:
    if re.fullmatch(r"sm_\d{2,3}", name):
        return Target("cuda", name, here=False)
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", name):
        return Target("rocm", name, here=False)
    if name in ("cpu", "mps"):
        return Target(name, here=False)
    raise ValueError(f"target must look like 'sm_90', 'gfx942', 'cpu' or 'mps', not {name!r}")
