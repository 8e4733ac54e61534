"""Two `lerp_` in one pass over memory: 16 bytes an element in place of 24. Importing this module imports Triton."""

import triton
import triton.language as tl
from torch import Tensor

from attn.backends.triton_parts.launch import cdiv, padded

ELEMENTS = 2048  # of one program


def blend_twice(total: Tensor, first: Tensor, first_share: Tensor, second: Tensor, second_share: Tensor) -> None:
    """All are contiguous float32 [B, M, H, K], but shares have K = 1 and `total` may have any batch stride."""
    width, vectors = total.shape[3], first_share.numel()
    block = max(1, ELEMENTS // padded(width))
    sizes = vectors, vectors // total.shape[0], total.stride(0)
    _kernel[(cdiv(vectors, block),)](
        total, first, first_share, second, second_share, *sizes, width, padded(width), block
    )


@triton.jit(do_not_specialize=["vectors", "vectors_per_batch"])
def _kernel(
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
