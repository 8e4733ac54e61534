"""Runs the CUDA kernels on a CPU, from their own source and through their own host code.

It checks their logic, their barriers and their use of shared memory. It says nothing of their speed, of NVRTC, or of
memory fences. With no GPU, `ATTN_TARGET=sm_80 pytest tests/conformance` holds that card's to the conformance suite.
"""

import ctypes
import shutil
import struct

from attn.backends.cuda import launch, params
from attn.core.target import Target
from attn.jit import driver
from tests.backends.cuda.without_gpu import pretend_to_be
from tests.emulator import translate

AVAILABLE = shutil.which("g++") is not None
ANCHOR = 1 << 46  # tensors lie on both sides of it


class Driver:
    """The few functions of libcuda that a launch needs."""

    def __init__(self):
        self.kept = []

    def cuLaunchKernelEx(self, config, kernel, arguments, extra):
        blocks, threads, shared_bytes, attributes, count = struct.unpack_from("I8xI8xI12xPI", config)
        kind, size = struct.unpack_from("I4xI", ctypes.string_at(attributes, 12)) if count else (None, None)
        cluster = size if kind == driver._CLUSTER_DIMENSION else 1
        packed = arguments._obj._objects
        if failure := translate.runtime().launch(kernel, packed, len(packed), blocks, threads, shared_bytes, cluster):
            raise AssertionError(f"{kernel.__name__}: {failure.decode()}")
        return 0

    def cuTensorMapEncodeTiled(self, to, kind, rank, address, sizes, strides, box, *options):
        assert all(stride % 16 == 0 and stride < 1 << 40 for stride in strides[:3]) and max(box) <= 256
        packed = struct.pack("10Q", address.value, *sizes, *strides[:3], *box[:2])
        ctypes.memmove(to, packed, len(packed))
        return 0

    def cuMemAlloc_v2(self, address, size):
        self.kept.append(ctypes.create_string_buffer(size.value))
        address._obj.value = ctypes.addressof(self.kept[-1])
        return 0

    def __getattr__(self, function):
        return lambda *arguments: 0


def emulate(arch, patch=setattr, multiprocessors=2):
    """Gives CPU tensors to that card's CUDA kernels. Pass `monkeypatch.setattr` unless it is for the whole process."""
    target = Target("cuda", arch, here=False)
    pretend_to_be(target, Driver(), multiprocessors, patch)
    patch(launch, "_kernel_of", lambda variant, name, *_: getattr(translate.kernels_of(variant), f"run_{name}"))
    patch(params, "_anchor", lambda device: ANCHOR)
    patch(params, "_tensor_map", params._tensor_map.__wrapped__)
    return target
