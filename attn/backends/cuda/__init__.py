"""Warp-specialised CUDA kernels for Hopper, compiled on first use by NVRTC. The kernels are in `kernels/`."""

import functools
import sys
from collections.abc import Iterator

import torch

from attn.backends.base import Refusal
from attn.backends.cuda import fp8 as in_eight_bits
from attn.backends.cuda.backward import backward
from attn.backends.cuda.forward import forward
from attn.backends.cuda.variants import DTYPES
from attn.core.facts import Facts
from attn.core.target import Target
from attn.jit import nvrtc as installation

__all__ = ["NAME", "backward", "backward_refusals", "forward", "forward_refusals", "machine_refusals", "reservations"]

NAME = "cuda_tiled"


def machine_refusals(target: Target) -> Iterator[Refusal]:
    if target.arch != "sm_90":
        yield Refusal(f"needs an sm_90 GPU, not {target}")
    elif target.here and sys.platform != "linux":
        yield Refusal(f"needs Linux, not {sys.platform}")
    elif target.here:
        yield from _compiler_refusals()


@functools.cache
def _compiler_refusals() -> tuple[Refusal, ...]:
    major = int((torch.version.cuda or "13").split(".")[0])
    mend = f"pip install cupy-cuda{major}x, and no other CuPy"
    try:
        version = installation.nvrtc_version()
    except ImportError:
        return (Refusal("CuPy is not installed", mend),)
    except Exception as error:  # each CuPy release has its own way of saying that a library is missing
        return (Refusal(f"CuPy cannot load NVRTC: {str(error).strip().splitlines()[0]}", mend),)
    # The driver may be too old for what a newer compiler makes; the kernels need PTX 8.1.
    if version[0] > major or version < (12, 1):
        return (Refusal(f"CuPy has NVRTC {version[0]}.{version[1]}, and torch has CUDA {torch.version.cuda}", mend),)
    return ()


def _common_refusals(facts: Facts, widest: int) -> Iterator[Refusal]:
    if facts.dtype not in (torch.float16, torch.bfloat16):
        yield Refusal(f"takes float16 and bfloat16, not {facts.dtype}")
    if facts.quantized:
        yield Refusal("does not read quantized keys and values")
    for name, dtype in (("output", facts.out_dtype), ("bias", facts.bias_dtype)):
        if dtype not in (None, *DTYPES):
            yield Refusal(f"has no kernel for a {dtype} {name}")
    for width in dict.fromkeys((facts.head_dim, facts.value_dim)):
        if width % 8 or width > widest:
            yield Refusal(f"takes head dimensions that are multiples of 8 up to {widest}, not {width}")
    if not facts.aligned:
        yield Refusal("needs a last stride of 1, and addresses and other strides that are multiples of 16 bytes")


def forward_refusals(facts: Facts) -> Iterator[Refusal]:
    yield from _common_refusals(facts, 512)
    if facts.page_size % 16:
        yield Refusal(f"takes pages whose size is a multiple of 16, not {facts.page_size}")
    elif facts.page_size and facts.key_starts:
        yield Refusal("takes paged sequences only from the start of their first page")


def backward_refusals(facts: Facts) -> Iterator[Refusal]:
    yield from _common_refusals(facts, 256)
    if facts.page_size:
        yield Refusal("has no backward pass over pages")
    if facts.needs_bias_gradient:
        yield Refusal("does not give the bias's gradient")
    if facts.deterministic:
        yield Refusal("sums dQ in no fixed order, and deterministic algorithms are on")


def reservations(facts: Facts) -> Iterator[Refusal]:
    yield from ()
