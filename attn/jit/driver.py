"""The few calls into the CUDA driver: loading kernels, describing tensors to TMA, and launching."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

_MAX_DYNAMIC_SHARED_BYTES = 8
_UINT16, _PROMOTE_128_BYTES = 1, 2
_SWIZZLES = {16: 1, 32: 2, 64: 3}  # by a box's columns
_TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT = 128, 64
_EARLY = (c_uint64 * 9)(6, 1)  # a CUlaunchAttribute that allows programmatic stream serialization
_PAIRED = (c_uint32 * 18)(4, 0, 2, 1, 1)  # and one for clusters of two blocks

current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda _: torch.cuda.current_stream().cuda_stream)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, doing: str) -> None:
    if status:
        name = c_char_p()
        _library().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"{doing} failed with {(name.value or b'error').decode()} ({status})")


def _call(function: str, *arguments: Any) -> None:
    _check(getattr(_library(), function)(*arguments), function)


def enter_context(device: int) -> None:
    """torch makes a context current only when it needs one, so a new thread may have none."""
    current = c_void_p()
    _call("cuCtxGetCurrent", byref(current))
    if current.value != _primary_context(device).value:
        _call("cuCtxSetCurrent", _primary_context(device))


@functools.cache
def _primary_context(device: int) -> c_void_p:
    handle, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(handle), device)
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


def load_module(cubin: bytes) -> c_void_p:
    """In the current context, for good: a captured graph may launch it at any later time."""
    module = c_void_p()
    _call("cuModuleLoadData", byref(module), cubin)
    return module


def find_function(module: c_void_p, name: str, shared_bytes: int) -> c_void_p:
    function = c_void_p()
    _call("cuModuleGetFunction", byref(function), module, name.encode())
    _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    return function


def zeroed_words(count: int, stream: int) -> int:
    """The address of 32-bit words that are never freed, and zero for whatever comes next on `stream`."""
    address = c_uint64()
    _call("cuMemAlloc_v2", byref(address), c_uint64(4 * count))
    _call("cuMemsetD32Async", address, 0, c_uint64(count), c_void_p(stream))
    return address.value


def tensor_map(address: int, sizes: Sequence[int], byte_strides: Sequence[int], box: Sequence[int]) -> bytes:
    """For 16-bit elements, innermost dimension first. That one has no stride."""
    rank = len(sizes)
    buffer = ctypes.create_string_buffer(_TENSOR_MAP_BYTES + _TENSOR_MAP_ALIGNMENT)
    aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % _TENSOR_MAP_ALIGNMENT
    layout = (c_uint64 * rank)(*sizes), (c_uint64 * rank)(*byte_strides)
    boxes = (c_uint32 * rank)(*box), (c_uint32 * rank)(*[1] * rank)
    options = 0, _SWIZZLES[box[0]], _PROMOTE_128_BYTES, 0
    _call("cuTensorMapEncodeTiled", c_void_p(aligned), _UINT16, rank, c_void_p(address), *layout, *boxes, *options)
    return ctypes.string_at(aligned, _TENSOR_MAP_BYTES)


class Launch:
    """A kernel with its one argument, ready to be started any number of times.

    An `early` one may start before the kernels ahead of it end, and waits for them itself. A `paired` one
    cannot be early.
    """

    def __init__(
        self,
        function: c_void_p,
        device: int,
        blocks: int,
        threads: int,
        shared: int,
        params: bytes,
        early: bool = False,
        paired: bool = False,
    ) -> None:
        self._device, self._function = device, function
        self._shape = struct.pack("7I4x", blocks, 1, 1, threads, 1, 1, shared)
        self._attributes = struct.pack("QI4x", ctypes.addressof(_PAIRED if paired else _EARLY), paired or early)
        self._arguments = (c_char_p * 1)(params)
        self._launch = _library().cuLaunchKernelEx

    def __call__(self, stream: int) -> None:
        config = self._shape + stream.to_bytes(8, "little") + self._attributes  # a CUlaunchConfig
        # Trying first spares every ordinary launch a look at the context.
        if self._launch(config, self._function, self._arguments, None):
            enter_context(self._device)
            _call("cuLaunchKernelEx", config, self._function, self._arguments, None)
