"""Takes CPU tensors through the host's side of a call on an H100, with a driver that only takes notes."""

import ctypes
import struct
import types
from typing import NamedTuple

import torch

from attn.api import explanation
from attn.backends.cuda import launch, params
from attn.core import torch_private
from attn.core.target import Target
from attn.jit import driver
from attn.ops import fp8_passes, preparing

STRUCTS = {
    "attn_backward_start": "RowParams",
    "attn_backward_finish": "RowParams",
    "attn_backward_bias": "BiasParams",
    "attn_combine": "CombineParams",
    "attn_copy_keys": "CopyParams",
    "attn_keep_to_bitmaps": "KeepParams",
}


class Started(NamedTuple):
    name: str
    blocks: int
    layout: object
    params: bytes

    def field(self, *path):
        offset, kind = 0, self.layout
        for name in path:
            own, kind = kind.members[name]
            offset += own
        return struct.unpack_from(kind.format, self.params, offset)[0]


class NotingDriver:
    def __init__(self, compiles):
        self.compiles, self.started, self.kernels = compiles, [], []

    def __getattr__(self, function):
        return lambda *arguments: 0

    def cuLaunchKernelEx(self, config, kernel, arguments, extra):
        name, layout = self.kernels[kernel.value - 1]
        packed = ctypes.string_at(arguments._obj, layout.size)
        self.started.append(Started(name, struct.unpack_from("I", config)[0], layout, packed))
        return 0

    def find(self, variant, name, *_):
        if self.compiles:
            launch._library_of(variant, variant.capability)
        self.kernels.append((name, variant.struct(STRUCTS.get(name, "Params"))))
        return ctypes.c_void_p(len(self.kernels))


def pretend_to_be(target, library, multiprocessors, patch):
    """`library` stands in for libcuda."""
    card = types.SimpleNamespace(multi_processor_count=multiprocessors, L2_cache_size=50 << 20)
    patch(torch.cuda, "get_device_properties", lambda device: card)
    patch(torch.cuda, "is_current_stream_capturing", lambda: False)
    patch(torch_private, "current_device", lambda: 0)
    patch(torch_private, "current_stream", lambda device: 0)
    patch(launch, "multiprocessors_of", lambda device: card.multi_processor_count)
    patch(launch, "_counters_of_streams", {})
    patch(driver, "_library", lambda: library)
    for module in (explanation, fp8_passes, preparing):
        patch(module, "target_of", lambda device: target)


def pretend(patch=setattr, compiles=False):
    """Returns the list of kernels started. Pass `monkeypatch.setattr` unless it is for the rest of the process."""
    noting = NotingDriver(compiles)
    pretend_to_be(Target("cuda", "sm_90", here=compiles), noting, 132, patch)
    patch(launch, "_kernel_of", noting.find)
    patch(params, "_anchor", lambda device: 0)
    patch(params, "_tensor_map", params._tensor_map.__wrapped__)
    return noting.started
