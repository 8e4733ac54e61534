"""The few calls into the CUDA driver: loading kernels, describing tensors to TMA, and launching."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from attn.core import torch_private
from attn.core.bound import run
from attn.jit import structs

# As cuda.h declares them, with unions flattened to the members in use.
_HEADER = """
struct CUlaunchAttribute { int id, padding; u32 value[16]; };
struct CUlaunchConfig {
  u32 grid[3], block[3], shared_bytes;
  void* stream;
  CUlaunchAttribute* attributes;
  u32 attribute_count;
};
"""
_ATTRIBUTE, _CONFIG = (structs.declared(name, _HEADER, {}) for name in ("CUlaunchAttribute", "CUlaunchConfig"))
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_MAX_DYNAMIC_SHARED_BYTES = 8
_RELAXED_CAPTURE = 2
_UINT16, _PROMOTE_128_BYTES = 1, 2
_SWIZZLES = {16: 1, 32: 2, 64: 3}  # by a box's columns
_TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT = 128, 64


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    """Trying first spares every ordinary call a look at the context."""
    if getattr(_library(), function)(*arguments):
        _enter_context()
        _check(function, *arguments)


def _check(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = c_char_p()
        _library().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"{function} failed with {(name.value or b'error').decode()} ({status})")


def _enter_context() -> None:
    """torch makes a context current only when it needs one. One of the right device, such as a green one, stays."""
    device, owner, context = _handle_of(torch_private.current_device()), c_int(), c_void_p()
    if _library().cuCtxGetDevice(byref(owner)) or owner.value != device.value:
        _check("cuDevicePrimaryCtxRetain", byref(context), device)
        _check("cuCtxSetCurrent", context)


def _handle_of(device: int) -> c_int:
    handle = c_int()
    _check("cuDeviceGet", byref(handle), device)
    return handle


@contextlib.contextmanager
def _beside_any_capture() -> Iterator[None]:
    """A graph that any thread is capturing would otherwise forbid allocation, and fail because of it."""
    mode = c_int(_RELAXED_CAPTURE)
    _enter_context()
    _check("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _check("cuThreadExchangeStreamCaptureMode", byref(mode))


def load_library(cubin: bytes) -> c_void_p:
    """For every context, and for good: a captured graph may launch it at any later time."""
    library = c_void_p()
    with _beside_any_capture():
        _check("cuLibraryLoadData", byref(library), cubin, None, None, 0, None, None, 0)
    return library


def find_kernel(library: c_void_p, name: str, shared_bytes: int, device: int) -> c_void_p:
    kernel = c_void_p()
    with _beside_any_capture():
        _check("cuLibraryGetKernel", byref(kernel), library, name.encode())
        _check("cuKernelSetAttribute", _MAX_DYNAMIC_SHARED_BYTES, shared_bytes, kernel, _handle_of(device))
    return kernel


def allocate(size: int) -> int:
    """The address of memory on the current device that is never freed."""
    address = c_uint64()
    with _beside_any_capture():
        _check("cuMemAlloc_v2", byref(address), c_uint64(size))
    return address.value


def zero_words(address: int, count: int, stream: int) -> None:
    _call("cuMemsetD32Async", c_uint64(address), 0, c_uint64(count), c_void_p(stream))


def stream_id(stream: int) -> int:
    """Unlike its handle, it is never reused, and tells the default streams of contexts and threads apart."""
    found = c_uint64()
    _call("cuStreamGetId", c_void_p(stream), byref(found))
    return found.value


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


def launch(
    kernel: c_void_p,
    stream: int,
    blocks: int,
    threads: int,
    shared_bytes: int,
    params: bytes,
    cluster: int = 1,
    dependent: bool = False,
) -> None:
    """Starts a kernel of one parameter. A `dependent` launch may begin before earlier kernels end, and awaits them."""
    attributes, count = _attributes(cluster, dependent)
    config = {"grid": [blocks, 1, 1], "block": [threads, 1, 1], "shared_bytes": shared_bytes, "stream": stream}
    config |= {"attributes": ctypes.addressof(attributes), "attribute_count": count}
    start = _library().cuLaunchKernelEx

    def launch(config: bytes, params: bytes) -> None:
        if start(config, kernel, byref(c_char_p(params)), None):
            _call("cuLaunchKernelEx", config, kernel, byref(c_char_p(params)), None)

    run(launch, _CONFIG.pack(config), params)


@functools.cache
def _attributes(cluster: int, dependent: bool) -> tuple[ctypes.Array[ctypes.c_char], int]:
    chosen = [{"id": _CLUSTER_DIMENSION, "value": [cluster, 1, 1]}] * (cluster > 1)
    chosen += [{"id": _PROGRAMMATIC_STREAM_SERIALIZATION, "value": [1]}] * dependent
    return ctypes.create_string_buffer(b"".join(map(_ATTRIBUTE.pack, chosen))), len(chosen)
