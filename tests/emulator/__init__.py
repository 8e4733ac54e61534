"""Runs the CUDA kernels for `mma.sync` on a CPU, from their own source and through their own host code.

It checks their logic, their barriers and their use of shared memory. It says nothing of their speed, or of NVRTC.
With no GPU, `ATTN_TARGET=sm_80 pytest tests/conformance` holds them to the whole conformance suite.
"""

import ctypes
import shutil
import struct

from attn.backends.cuda import launch
from attn.core.target import Target
from tests.backends.cuda.without_gpu import pretend_to_be
from tests.emulator import translate

AVAILABLE = shutil.which("g++") is not None


class Driver:
    """The few functions of libcuda that a launch needs."""

    def __init__(self):
        self.kept = []

    def cuLaunchKernelEx(self, config, kernel, arguments, extra):
        blocks, threads, shared_bytes = struct.unpack_from("I8xI8xI", config)
        if failure := translate.runtime().launch(kernel, arguments._obj, blocks, threads, shared_bytes):
            raise AssertionError(f"{kernel.__name__}: {failure.decode()}")
        return 0

    def cuMemAlloc_v2(self, address, size):
        self.kept.append(ctypes.create_string_buffer(size.value))
        address._obj.value = ctypes.addressof(self.kept[-1])
        return 0

    def __getattr__(self, function):
        return lambda *arguments: 0


def emulate(arch, patch=setattr, multiprocessors=2):
    """Gives CPU tensors to that card's CUDA kernels. Pass `monkeypatch.setattr` unless it is for the whole process."""
    target = Target("cuda", arch, here=False, asked_for=True)
    pretend_to_be(target, Driver(), multiprocessors, patch)
    patch(launch, "_kernel_of", lambda variant, name, *_: getattr(translate.kernels_of(variant), f"run_{name}"))
    return target
