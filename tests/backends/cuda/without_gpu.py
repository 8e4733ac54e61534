"""Takes CPU tensors through the host's side of a call on an H100, with a driver that does nothing."""

import types

import torch

from attn.api import explanation
from attn.backends.cuda import launch as launching
from attn.core.target import Target
from attn.jit import driver
from attn.ops import passes, plan


class IdleDriver:
    def __getattr__(self, function):
        return lambda *arguments: 0


def pretend():
    """For the rest of the process."""
    card = types.SimpleNamespace(multi_processor_count=132, L2_cache_size=50 << 20)
    torch.cuda.get_device_properties = lambda device: card
    torch.cuda.current_device = lambda: None
    torch.cuda.is_current_stream_capturing = lambda: False
    launching.multiprocessors_of = lambda device: card.multi_processor_count
    driver._library = IdleDriver
    driver.current_device, driver.current_stream = lambda: -1, lambda device: 0
    for module in (explanation, passes, plan):
        module.target_of = lambda device: Target("cuda", "sm_90")
