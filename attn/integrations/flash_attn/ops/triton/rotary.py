"""`flash_attn.ops.triton.rotary`."""

import torch
from torch import Tensor

from attn.integrations.flash_attn._rotary import rotate


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb` unseen by autograd, for callers with a backward pass of their own. `conjugate` turns back."""
    with torch.no_grad():
        turned = rotate(x, cos, -sin if conjugate else sin, seqlen_offsets, cu_seqlens, interleaved)
    if not inplace:
        return turned
    x.data.copy_(turned)
    return x
