"""CUDA kernels for NVIDIA GPUs, compiled on first use by NVRTC. The kernels are in `csrc/`."""

import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator

import torch

from attn.backends import decoding
from attn.backends.base import Implementation, Refusal, Spec, no_refusals
from attn.backends.cuda import backward, block_lists, decode, forward, fp8, wide_decode
from attn.backends.cuda.sm80 import backward as sm80_backward
from attn.backends.cuda.sm80 import forward as sm80_forward
from attn.backends.cuda.sm80 import tiles as sm80_tiles
from attn.backends.cuda.variants import DTYPES
from attn.backends.fp8 import quantizing_first
from attn.core.bound_tensor import VECTOR_BYTES, row_alignment
from attn.core.target import Target
from attn.jit import nvrtc
from attn.scores import cuda as scores

_HALVES = torch.float16, torch.bfloat16
_WIDEST_BACKWARD = 256


def machine_refusals(target: Target) -> Iterator[Refusal]:
    if target.arch != "sm_90":
        yield Refusal(f"needs an sm_90 GPU, not {target}")
    elif target.here:
        yield from _installation_refusals()


def _sm80_machine_refusals(target: Target) -> Iterator[Refusal]:
    if target.capability not in sm80_tiles.CAPABILITIES:
        yield Refusal(f"needs an NVIDIA GPU from Turing to Hopper, or a consumer Blackwell one, not {target}")
    elif target.here:
        yield from (missing := list(_installation_refusals()))
        if not missing and target.capability >= 120 and (version := nvrtc.load().version) < (12, 8):
            yield Refusal("needs NVRTC 12.8 or later for {}, not {}.{}".format(target, *version))


def _installation_refusals() -> Iterator[Refusal]:
    if sys.platform != "linux":
        yield Refusal(f"needs Linux, not {sys.platform}")
    else:
        yield from _compiler_refusals()


@functools.cache
def _compiler_refusals() -> tuple[Refusal, ...]:
    try:
        nvrtc.load()
    except nvrtc.Unavailable as error:
        return (Refusal(f"needs NVRTC, but {error}", f"pip install cupy-cuda{nvrtc.cuda_major()}x, and no other CuPy"),)
    return ()


def can_run_on(target: Target) -> bool:
    return any(each.built_for(target) and not list(each.machine_refusals(target)) for each in (TILED, TILED_SM80))


def has_both_passes(target: Target, dtype: torch.dtype, widths: Iterable[int]) -> bool:
    """Under any tensor mask, for which Turing has no room beside wide heads."""
    dtypes, widest = (_HALVES, _WIDEST_BACKWARD) if target.capability >= 80 else ((torch.float16,), 128)
    return dtype in dtypes and all(width % 8 == 0 and width <= widest for width in widths)


def _operand_refusals(spec: Spec) -> Iterator[Refusal]:
    problem, out = spec.problem, spec.outputs.out
    if problem.query.dtype not in _HALVES:
        yield Refusal(f"takes float16 and bfloat16, not {problem.query.dtype}")
    for name, tensor in (("output", out), ("bias", problem.mask.bias), ("bias", problem.mask.second_bias)):
        if tensor is not None and tensor.dtype not in DTYPES:
            yield Refusal(f"has no kernel for a {tensor.dtype} {name}")
    for tensor in problem.score_mod.tensors if problem.score_mod else ():
        if tensor.dtype not in scores.READS:
            yield Refusal(f"cannot read a captured tensor of {tensor.dtype}")
    if any(row_alignment(tensor) < VECTOR_BYTES for tensor in (*problem[:3], out)):
        yield Refusal("needs a last stride of 1, and addresses and other strides that are multiples of 16 bytes")


def _tiled_refusals(spec: Spec, widest: int) -> Iterator[Refusal]:
    problem = spec.problem
    yield from _operand_refusals(spec)
    for width in dict.fromkeys((problem.query.shape[-1], spec.outputs.out.shape[-1])):
        if width % 8 or width > widest:
            yield Refusal(f"takes head dimensions that are multiples of 8 up to {widest}, not {width}")
    if spec.gradients is not None and (problem.mask.paged or problem.quantized):
        yield Refusal("has no backward pass over pages or codes")


def _hopper_refusals(spec: Spec) -> Iterator[Refusal]:
    yield from _tiled_refusals(spec, 512 if spec.gradients is None else _WIDEST_BACKWARD)
    yield from block_lists.refusals(spec.problem, 128, 32)
    if spec.gradients is not None:
        yield from backward.refusals(spec.problem, spec.gradients, spec.deterministic)
    elif forward.gathers(spec.problem):
        yield from forward.gathering_refusals(spec.problem)


def _sm80_refusals(spec: Spec) -> list[Refusal]:
    found = [*_tiled_refusals(spec, sm80_tiles.WIDEST), *block_lists.refusals(spec.problem, 64, 16)]
    if spec.problem.quantized:
        found.append(Refusal("does not read quantized keys and values on this card"))
    if spec.target.capability < 80 and torch.bfloat16 in (spec.problem.query.dtype, spec.outputs.out.dtype):
        found.append(Refusal(f"has no instructions for bfloat16 on {spec.target}"))
    if spec.gradients is not None and not found:
        found += sm80_backward.refusals(spec.problem, spec.gradients, spec.deterministic, spec.target.capability)
    return found


def _prepare_sm80(spec: Spec) -> None:
    capability = spec.target.capability
    if spec.output_gradients is None or spec.gradients is None:
        sm80_forward.forward(spec.problem, spec.outputs, capability)
    else:
        sm80_backward.backward(spec.problem, spec.outputs, spec.output_gradients, spec.gradients, capability)


def _prepare_tiled(spec: Spec) -> None:
    if spec.output_gradients is None or spec.gradients is None:
        forward.forward(spec.problem, spec.outputs)
    else:
        backward.backward(spec.problem, spec.outputs, spec.output_gradients, spec.gradients, spec.deterministic)


def _decode_refusals(spec: Spec) -> Iterator[Refusal]:
    yield from decoding.refusals(spec)
    if spec.direction == "forward":
        yield from _operand_refusals(spec)
        yield from decode.refusals(spec.problem, spec.outputs.out)
        if 64 < spec.problem.query.shape[-1] < 128 and not any(_wide_refusals(spec)):
            yield Refusal("is slower than cuda_wide_decode at head dimensions between 64 and 128")


def _wide_refusals(spec: Spec) -> Iterator[Refusal]:
    if spec.problem.mask.indices is None:
        yield from decoding.refusals(spec)
    elif spec.direction == "backward":
        yield Refusal("has no backward pass under a TopKMask")
    if spec.direction == "forward":
        yield from _operand_refusals(spec)
        yield from wide_decode.refusals(spec.problem, spec.outputs)


TILED = Implementation(
    backend="cuda_tiled",
    name="cuda_tiled",
    prepare=_prepare_tiled,
    machine_refusals=machine_refusals,
    refusals=_hopper_refusals,
    built_for=lambda target: target.capability == 90,
    block_masks=True,
    score_mod=True,
)
TILED_SM80 = dataclasses.replace(
    TILED,
    name="cuda_tiled_sm80",
    prepare=_prepare_sm80,
    machine_refusals=_sm80_machine_refusals,
    refusals=_sm80_refusals,
    built_for=lambda target: target.capability != 90,
)
FP8 = quantizing_first(TILED, "cuda_fp8", fp8)
DECODE = Implementation(
    backend=decoding.BACKEND,
    name="cuda_decode",
    prepare=lambda spec: decode.forward(spec.problem, spec.outputs),
    machine_refusals=machine_refusals,
    refusals=_decode_refusals,
    reservations=decoding.reservations,
    score_mod=True,
)
WIDE_DECODE = dataclasses.replace(
    DECODE,
    name="cuda_wide_decode",
    prepare=lambda spec: wide_decode.forward(spec.problem, spec.outputs),
    refusals=_wide_refusals,
    reservations=functools.partial(decoding.reservations, widest=512),
)
TOPK = dataclasses.replace(
    WIDE_DECODE, backend=TILED.backend, name="cuda_topk", reservations=no_refusals, score_mod=False, gathers=True
)
