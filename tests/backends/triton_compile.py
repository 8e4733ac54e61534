"""Compiles Triton kernels for a GPU that is not here, by running a backend's real launch code on CPU tensors.

    def launches(target):  # in an importable module; yields (label, function that launches)
        yield "causal", lambda: run_on(TILED, problem, outputs)

    for kernel in compile_for("gfx942", launches): ...

Kernels defined under Triton's interpreter cannot be compiled, so `compile_for` works in a new process.
"""

import contextlib
import functools
import multiprocessing
import os
import pickle
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from attn.backends.base import Spec
from attn.backends.triton.common.availability import installed_version
from attn.core.target import target_named, target_of

ROOT = Path(__file__).parents[2]
KB = 1024
# The most that one thread block may ask for. Triton compiles a kernel that asks for more, and fails to launch it.
SHARED_MEMORY = {
    "sm_80": 163 * KB,
    "sm_86": 99 * KB,
    "sm_89": 99 * KB,
    "sm_90": 227 * KB,
    "sm_100": 227 * KB,
    "sm_120": 99 * KB,
    "gfx90a": 64 * KB,
    "gfx942": 64 * KB,
    "gfx950": 160 * KB,
    "gfx1100": 64 * KB,
    "gfx1201": 64 * KB,
    "gfx1250": 320 * KB,
}
TENSOR_MEMORY_COLUMNS = 512  # sm_100


class Compiled(NamedTuple):
    label: str
    name: str
    key: str  # equal for launches that share a compiled kernel
    shared: int  # bytes
    tensor_memory: int  # columns
    registers: int
    spilled: int  # bytes of scratch memory for each thread
    ttgir: str
    assembly: str  # PTX or AMDGCN
    cubin: bytes

    def __str__(self):
        return f"{self.label} {self.name}: {self.shared} B shared, {self.registers} registers, {self.spilled} B spilled"

    __repr__ = __str__


def has_tuned_compiler():
    """Whether this is the Triton that the tables were tuned with."""
    return installed_version()[:2] == (3, 6)


def run_on(implementation, problem, *results):
    """Runs its host code on real tensors, past dispatch. `results` are the outputs, and both kinds of gradient."""
    implementation.prepare(Spec(target_of(problem.query.device), problem, *results))


def compile_for(target, launches, *arguments):
    """Every kernel launched by `launches(target, *arguments)`, which must be a function at the top of a module."""
    return _parent().submit(_in_a_fork, pickle.dumps((target, launches, arguments))).result()


@contextlib.contextmanager
def pretending(target):
    """Launches inside this block compile for `target` and run nothing. Yields the list of Triton's kernels."""
    import triton
    from triton.backends.compiler import GPUTarget

    from attn.backends.triton.common import launch
    from attn.ops import preparing
    from benchmarks.decode_calls import triton_only

    if target.startswith("sm_"):
        gpu = GPUTarget("cuda", int(target.removeprefix("sm_")), 32)
    else:
        gpu = GPUTarget("hip", target, 64 if target.startswith("gfx9") else 32)
    driver = mock.Mock(get_current_target=lambda: gpu, get_current_device=lambda: target)
    kernels, run = [], triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernels.append(run(function, *arguments, warmup=True, **options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(launch, "target_of", lambda device: target_named(target)),
        mock.patch.object(preparing, "target_of", lambda device: target_named(target)),
        triton_only(),
    ):
        yield kernels


def describe(label, kernel):
    if "amdgcn" in kernel.asm:
        assembly = kernel.asm["amdgcn"]
        report, fields = assembly, (r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)")
    else:
        assembly = kernel.asm["ptx"]
        report, fields = _resource_usage(kernel.asm["cubin"]), (r"REG:(\d+)", r"STACK:(\d+)")
    registers, spilled = (int(re.search(field, report)[1]) for field in fields)
    memory = kernel.metadata.shared, getattr(kernel.metadata, "tmem_size", 0) or 0
    code = kernel.asm["ttgir"], assembly, kernel.asm.get("cubin", b"")
    return Compiled(label, kernel.name, kernel.hash, *memory, registers, spilled, *code)


def inspected(cubin, tool, flag):
    """What one of the NVIDIA tools that come with Triton prints."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([getattr(triton.knobs.nvidia, tool).path, flag, file.name], text=True)


def _resource_usage(cubin):
    return inspected(cubin, "cuobjdump", "-res-usage")


@functools.cache
def _parent():
    """Imports torch and Triton once. Its forks do the work, so that none meets another's patches, plans or crash."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_import_triton_to_compile)


def _import_triton_to_compile():
    os.environ.pop("TRITON_INTERPRET", None)
    from triton.runtime.cache import triton_key

    triton_key()  # hashes the whole compiler, and remembers


def _in_a_fork(request):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(_compile, request).result()


def _compile(request):
    target, launches, arguments = pickle.loads(request)  # only here, since a test's module may start CUDA on import
    compiled = []
    with pretending(target) as kernels:
        for label, launch in launches(target, *arguments):
            launch()
            compiled += [describe(label, kernel) for kernel in kernels]
            kernels.clear()
    return compiled
