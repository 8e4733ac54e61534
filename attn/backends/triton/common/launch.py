"""Launch settings, and the one place where kernels are launched."""

import warnings
from typing import Any, NamedTuple

import torch
import triton

from attn.backends.triton.common.numerics import INTERPRETED
from attn.core.target import Target, target_of
from attn.jit.private_folder import private_folder

MAX_PROGRAMS = 2**31 - 1
MAX_AMD_THREADS = 2**32 - 1  # of all programs together


class Tiles(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys
    warps: int
    stages: int
    # The most dimensions of a result that one program accumulates. Wider results are shared among programs.
    block_out: int = 512
    # If not 0, products over the head dimension read both operands this many dimensions at a time.
    block_sum: int = 0
    # Compiler options that only this target knows, such as AMD's `waves_per_eu`.
    options: tuple[tuple[str, int], ...] = ()


def launch_target(device: torch.device) -> Target:
    """The machine to plan for. Compile tests replace `target_of` here, to plan for a GPU with CPU tensors."""
    return target_of(device)


def dot_precision(dtype: torch.dtype, target: Target) -> str:
    """How to multiply: as accurately as float32, unless torch's own matrix products may use TF32."""
    if dtype != torch.float32 or target.platform != "cuda":
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def padded(width: int) -> int:
    """The narrowest tile that holds `width` dimensions and that `tl.dot` accepts."""
    return max(16, 1 << (width - 1).bit_length())


def launch(kernel: triton.JITFunction, programs: int, tiles: Tiles, *arguments: Any) -> Any:
    """Launches a 1-D grid, since the other two axes stop at 65,535. Returns the compiled kernel, if any."""
    if programs > (most := _most_programs(tiles.warps)):
        raise ValueError(f"this call needs {programs} thread blocks and this GPU takes {most}: split the batch")
    if INTERPRETED:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # numpy remarks on every infinity
            kernel[(programs,)](*arguments)
        return None
    # Fused, `product * scale - lse` is not 0 for a row's top score, and overflows the exponential if that is huge.
    options = dict(tiles.options, num_warps=tiles.warps, num_stages=tiles.stages, enable_fp_fusion=False)
    try:
        return kernel[(programs,)](*arguments, **options)
    except OSError as error:  # only now, since a read-only cache that holds the kernel serves well
        folder, triton.knobs.cache.dir = triton.knobs.cache.dir, private_folder()
        compiled = kernel[(programs,)](*arguments, **options)
        warnings.warn(
            f"Triton cannot write to {folder} ({error.strerror}), so attn's kernels are kept only until this process "
            "ends. Set TRITON_CACHE_DIR to a writable folder.",
            stacklevel=2,
        )
        return compiled


def _most_programs(warps: int) -> int:
    if not torch.version.hip:
        return MAX_PROGRAMS
    return MAX_AMD_THREADS // (warps * torch.cuda.get_device_properties().warp_size)
