"""Decoding: few queries on many keys, which are shared out among all of the GPU's multiprocessors.

On the host, `tables` and `plan` choose tiles and the grid. In the first kernel, `splits`, each program finds its
stream-K range by `schedule` and multiplies by `operands`, which reads codes through `unpack`. The second, `combine`,
puts together what was split.
"""

from collections.abc import Iterator

import torch

from attn.backends import decoding
from attn.backends.base import Implementation, Refusal, Spec
from attn.backends.triton import tiled
from attn.backends.triton.common import availability

MAX_HEAD_DIM = tiled.MAX_HEAD_DIM + 64  # MLA's keys carry 64 positional features that its values lack
MAX_FLOAT32_DIM = 256


def _refusals(spec: Spec) -> Iterator[Refusal]:
    yield from decoding.refusals(spec)
    query = spec.problem.query
    if spec.direction == "backward":
        return
    if query.dtype is torch.float32 and max(query.shape[-1], spec.outputs.out.shape[-1]) > MAX_FLOAT32_DIM:
        yield Refusal(f"takes float32 with head dimensions up to {MAX_FLOAT32_DIM}")
    else:
        yield from tiled.refusals(spec, MAX_HEAD_DIM)


def _reservations(spec: Spec) -> Iterator[Refusal]:
    yield from availability.reservations(spec)
    if spec.problem.query.shape[-1] <= tiled.MAX_HEAD_DIM:  # or no other kernel takes it
        yield from decoding.reservations(spec)


def _prepare(spec: Spec) -> None:
    from attn.backends.triton.decode.splits import compute_output

    compute_output(spec.problem, spec.outputs)


DECODE = Implementation(
    backend=decoding.BACKEND,
    name="triton_decode",
    prepare=_prepare,
    machine_refusals=availability.machine_refusals,
    refusals=_refusals,
    reservations=_reservations,
    batch_invariant=True,
    block_masks=True,
    score_mod=True,
)
