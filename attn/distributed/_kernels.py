"""The ring's passes over memory, on a GPU. Importing this module imports Triton.

Tensors are contiguous [B, M, H, K], except that `total`, which is float32, may have any batch stride.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn.backends.triton.common.launch import Tiles, launch, padded
from attn.backends.triton.common.numerics import widen
from attn.core.arithmetic import ceil_div

ELEMENTS = 2048  # of one program
SETTINGS = Tiles(0, 0, warps=4, stages=1)


def blend_twice(total: Tensor, first: Tensor, first_share: Tensor, second: Tensor, second_share: Tensor) -> None:
    """Two `lerp_` in one pass: 16 bytes an element in place of 24. The shares have K = 1."""
    width, vectors = total.shape[3], first_share.numel()
    block = max(1, ELEMENTS // padded(width))
    sizes = vectors, vectors // total.shape[0], total.stride(0)
    parts = first, first_share, second, second_share
    with torch.cuda.device_of(total):
        launch(_blend_twice, ceil_div(vectors, block), SETTINGS, total, *parts, *sizes, width, padded(width), block)


def add_into(total: Tensor, part: Tensor) -> None:
    """`total += part` with wide loads, which torch gives up when the dtypes differ."""
    size = part[0].numel()
    with torch.cuda.device_of(total):
        launch(
            _add_into, part.shape[0] * ceil_div(size, ELEMENTS), SETTINGS, total, part, size, total.stride(0), ELEMENTS
        )


@triton.jit
def _add_into(total: tl.tensor, part: tl.tensor, size: tl.tensor, batch_stride: tl.tensor, BLOCK: tl.constexpr) -> None:
    program, blocks = tl.program_id(0), tl.cdiv(size, BLOCK)
    batch = (program // blocks).to(tl.int64)
    place = (program % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total += batch * batch_stride + place
    inside = place < size
    tl.store(total, tl.load(total, inside) + widen(tl.load(part + batch * size + place, inside)), inside)


@triton.jit(do_not_specialize=["vectors", "vectors_per_batch"])
def _blend_twice(
    total: tl.tensor,
    first: tl.tensor,
    first_share: tl.tensor,
    second: tl.tensor,
    second_share: tl.tensor,
    vectors: tl.tensor,
    vectors_per_batch: tl.tensor,
    batch_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    vector = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    feature = tl.arange(0, PADDED)[None, :]
    exists = vector < vectors
    inside = exists & (feature < WIDTH)
    place = vector * WIDTH + feature
    total += vector // vectors_per_batch * batch_stride + vector % vectors_per_batch * WIDTH + feature
    result = tl.load(total, inside)
    result = _lerp(result, tl.load(first + place, inside), tl.load(first_share + vector, exists))
    result = _lerp(result, tl.load(second + place, inside), tl.load(second_share + vector, exists))
    tl.store(total, result, inside)


@triton.jit
def _lerp(start: tl.tensor, end: tl.tensor, share: tl.tensor) -> tl.tensor:
    """Exact at both ends."""
    return start * (1 - share) + end * share
