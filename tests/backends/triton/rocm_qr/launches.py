"""Calls of the three Triton backends for the AMD compile tests. Their tensors are never read."""

import functools
from typing import NamedTuple
from unittest import mock

import torch

from attn.backends.triton.decode import DECODE
from attn.backends.triton.rocm_qr import QR_PREFETCH
from attn.backends.triton.tiled import TILED
from attn.core.problem import Coefficients
from attn.core.quantized import ENCODINGS
from tests.backends.triton.tiled.launches import Variant, passes
from tests.backends.triton_compile import run_on


class Launch(NamedTuple):
    backend: str  # "rocm_qr", "split_k", or "triton_tiled" for both its passes
    head_dim: int
    # Variant's, and any of: huge (K and V lie in over 2 GiB), a format of codes, no_prefetch, and for split_k
    # tree (16 queries where there would be one)
    features: str = ""
    dtype: torch.dtype = torch.bfloat16

    def __str__(self):
        return f"{self.backend} {Variant(self.head_dim, self.dtype, self.features)}"


def launches(target, wanted):
    for launch in wanted:
        yield str(launch), functools.partial(_run, launch)


def _run(launch):
    features = launch.features.split()
    variant = Variant(launch.head_dim, launch.dtype, launch.features, length=1024, heads=8)
    problem, outputs, output_gradients, gradients = passes(variant)
    if "huge" in features:
        storage = torch.empty(2**31 // launch.dtype.itemsize, dtype=launch.dtype)  # never touched, so never resident
        key, value = (storage.as_strided(problem.key.shape, problem.key.stride(), offset) for offset in (0, 1024))
        problem = problem._replace(key=key, value=value)
    for name in ENCODINGS.keys() & features:
        problem = _quantized(problem, name)

    if launch.backend == "split_k":
        queries = 16 if "tree" in features else 1
        problem = problem._replace(query=problem.query[:, :queries], mask=problem.mask._replace(max_q=queries))
        run_on(DECODE, problem, outputs)
    elif launch.backend == "triton_tiled":
        run_on(TILED, problem, outputs)
        if problem.key_coefficients is None:
            run_on(TILED, problem, outputs, output_gradients, gradients)
    elif "no_prefetch" in features:
        _forward_without_prefetch(problem, outputs)
    else:
        run_on(QR_PREFETCH, problem, outputs)


def _quantized(problem, name):
    *rows, width = problem.key.shape
    key, value = torch.empty(2, *rows, width // 2 if name == "int4" else width, dtype=ENCODINGS[name].dtype)
    scale = torch.empty(*rows, 4 if name == "int4" else 1, dtype=torch.float16)
    coefficients = Coefficients(scale, torch.empty_like(scale) if name == "int4" else None)
    return problem._replace(key=key, value=value, key_coefficients=coefficients, value_coefficients=coefficients)


def _forward_without_prefetch(problem, outputs):
    import triton.language as tl

    from attn.backends.triton.rocm_qr import kernel

    plan, tiles = kernel.plan_for(problem)
    with mock.patch.object(kernel, "plan_for", return_value=(plan._replace(prefetch=tl.constexpr(False)), tiles)):
        run_on(QR_PREFETCH, problem, outputs)
