"""Launch settings, and the one place where kernels are launched."""

import contextlib
import os
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import triton

from attn.backends.triton.common.hidden import Unspecialised
from attn.backends.triton.common.numerics import INTERPRETED
from attn.core.bound import Bound, run
from attn.core.bound_tensor import BoundTensor
from attn.core.target import Target, target_of
from attn.jit.private_folder import private_folder

Settings = Callable[[], contextlib.AbstractContextManager[Any]]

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


def launch(
    kernel: triton.JITFunction,
    programs: int,
    tiles: Tiles,
    *arguments: Any,
    settings: Settings = contextlib.nullcontext,
) -> None:
    """Launches a 1-D grid, since the other two axes stop at 65,535. The kernel is compiled inside `settings()`."""
    classes: list[Bound] = []
    pointing = _with_pointers(arguments, classes)
    run(_Launcher(kernel, tiles, settings).launch, programs, tuple(classes), *pointing)


def _with_pointers(argument: Any, classes: list[Bound]) -> Any:
    """Also lists what Triton would specialise on, of all that may differ between the launches of a spec."""
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), [_with_pointers(each, classes) for each in argument])
    if isinstance(argument, BoundTensor):
        argument = argument.pointer
        classes.append(Bound("{}.data_ptr() % 16 == 0", argument))
        if torch.version.hip:
            classes.append(Bound("{}.untyped_storage().size() < 1 << 31", argument))
    elif isinstance(argument, Bound) and not isinstance(argument, Unspecialised):
        classes.append(Bound("({0} == 1) + 2 * ({0} % 16 == 0) + 4 * ({0} >= 1 << 31)", argument))
    return argument


class _Launcher:
    """Goes straight to the compiled kernel: Triton's own search for it takes longer than a decoding step."""

    def __init__(self, kernel: triton.JITFunction, tiles: Tiles, settings: Settings) -> None:
        self._kernel, self._settings, self._most = kernel, settings, _most_programs(tiles.warps)
        # Fused, `product * scale - lse` is not 0 for a row max, and overflows the exponential if that is huge.
        self._options: dict[str, Any] = dict(tiles.options, enable_fp_fusion=False)
        self._options |= {"num_warps": tiles.warps, "num_stages": tiles.stages}
        self._compiled: dict[Hashable, Any] = {}

    def launch(self, programs: int, classes: Hashable, *arguments: Any) -> None:
        if programs > self._most:
            raise ValueError(
                f"this call needs {programs} thread blocks and this GPU takes {self._most}: split the batch"
            )
        if (compiled := self._compiled.get(classes)) is not None:
            compiled[programs, 1, 1](*arguments)
        elif INTERPRETED:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # numpy remarks on every infinity
                self._kernel[(programs,)](*arguments)
        else:
            with self._settings():
                self._compiled[classes] = self._compile_and_launch(programs, arguments)

    def _compile_and_launch(self, programs: int, arguments: tuple[Any, ...]) -> Any:
        if os.environ.get("ATTN_TARGET"):  # that card's instructions, which Triton then assembles for this one
            self._options["arch"] = f"sm{target_of(torch.device('cuda', torch.cuda.current_device())).capability}"
        try:
            return self._kernel[(programs,)](*arguments, **self._options)
        except OSError as error:  # only now, since a read-only cache that holds the kernel serves well
            folder, triton.knobs.cache.dir = triton.knobs.cache.dir, private_folder()
            compiled = self._kernel[(programs,)](*arguments, **self._options)
            warnings.warn(
                f"Triton cannot write to {folder} ({error.strerror}), so attn's kernels are kept only until this "
                "process ends. Set TRITON_CACHE_DIR to a writable folder.",
                stacklevel=2,
            )
            return compiled


def _most_programs(warps: int) -> int:
    if not torch.version.hip:
        return MAX_PROGRAMS
    return MAX_AMD_THREADS // (warps * torch.cuda.get_device_properties().warp_size)
