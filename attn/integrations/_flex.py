"""`flex_attention`: torch's signature, layout and `BlockMask` on attn's kernels.

A BlockMask's lists become a `BlockSparseMask`, and its `mask_mod` a part of the score function. So nothing is kept from
one call to the next, and whatever the lists or the captured tensors hold at a call is what counts.
"""

import math
import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attn.api.attention import memory_efficient_attention
from attn.bias import BlockSparseMask
from attn.core.arithmetic import ceil_div
from attn.core.checks import check_dense, check_device
from attn.core.mask import MAX_SPARSE_BLOCK, MIN_SPARSE_BLOCK
from attn.core.torch_private import is_any_autocast_enabled, is_watched
from attn.scores.tracing import ScoreFunction

if TYPE_CHECKING:  # importing it loads the compiler
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreFunction | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: "AuxRequest | None" = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, which here needs no `torch.compile`.

    Args:
        query, key, value: [B, H, M, K]. `key` and `value` may have a batch of 1.
        score_mod: `score_mod(score, b, h, i, j)` replaces each score.
        block_mask: As in torch's kernels, a block that it does not list is hidden, a full one is seen, and `mask_mod`
            decides in the others.
        enable_gqa: Lets `key` and `value` have fewer heads than `query`.
        kernel_options: Not read, since they tune torch's kernels.
        return_aux: Which of `lse` and `max_scores` to return, each [B, H, Mq]. The second takes another forward pass.

    Returns:
        The output, or (output, lse), or (output, AuxOutput).
    """
    _check_operands(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("give return_lse or return_aux, not both")
    mask = None
    if block_mask is not None:
        mask, score_mod = _translated(block_mask, score_mod, query, key.shape[2])
    if key.shape[0] == 1:
        key, value = [each.expand(query.shape[0], -1, -1, -1) for each in (key, value)]
    operands = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)

    # Like torch's, the output is laid out as the query is.
    heads_first, destination = query.stride(1) > query.stride(2), None
    if heads_first and not (torch.is_grad_enabled() or is_watched() or is_any_autocast_enabled()):
        destination = query.new_empty(*query.shape[:3], value.shape[3]).transpose(1, 2)
    wants_lse: Any = bool(return_lse or (return_aux is not None and (return_aux.lse or return_aux.max_scores)))
    found = memory_efficient_attention(
        *operands, mask, 0, scale, return_lse=wants_lse, out=destination, score_mod=score_mod
    )
    out, lse = found if wants_lse else (found, None)
    out = out.transpose(1, 2).contiguous() if heads_first else out.transpose(1, 2)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    highest = _max_scores(*operands, mask, scale, score_mod, lse) if return_aux.max_scores else None
    return out, AuxOutput(lse if return_aux.lse else None, highest)


def _check_operands(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_dense(name, tensor)
        if tensor.ndim != 4:
            raise ValueError(f"{name} must be [B, H, M, K], not {list(tensor.shape)}")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}, which needs enable_gqa=True")


def _max_scores(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float | None, score_mod: ScoreFunction | None, lse: Any
) -> Tensor:
    """The LSE of scores that are so magnified that all but the highest vanish in its rounding."""
    factor = 2.0**60 if query.dtype is torch.float64 else 2.0**28

    def magnified(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (score if score_mod is None else score_mod(score, b, h, i, j)) * factor

    with torch.no_grad():
        _, found = memory_efficient_attention(query, key, value, mask, 0, scale, return_lse=True, score_mod=magnified)
        return torch.where(found.isfinite(), found / factor, lse)  # where that overflows, they have vanished already


def _translated(
    block_mask: "BlockMask", score_mod: ScoreFunction | None, query: Tensor, keys: int
) -> tuple[BlockSparseMask | None, ScoreFunction | None]:
    from torch.nn.attention.flex_attention import BlockMask, noop_mask

    if not isinstance(block_mask, BlockMask):
        raise ValueError(f"block_mask must be torch's BlockMask, not {type(block_mask).__name__}")
    check_device("block_mask", block_mask.kv_indices, query.device)
    lengths, mask_mod = (query.shape[2], keys), block_mask.mask_mod
    rows, columns = [operator.index(each) for each in block_mask.BLOCK_SIZE]
    if min(rows, columns) < 1 << 30 and tuple(block_mask.seq_lengths) != lengths:  # or it is torch's mask of anything
        raise ValueError(f"block_mask is for the lengths {tuple(block_mask.seq_lengths)}, but the call has {lengths}")
    shape = query.shape[0], query.shape[1], ceil_div(lengths[0], rows), ceil_div(keys, columns)
    listed, full = _dense(block_mask.kv_num_blocks, block_mask.kv_indices, shape), None
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        full = _dense(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, shape)
        listed = listed | full
    sparse = _sparse(listed, (rows, columns), lengths)
    if 0 in shape or (sparse is not None and mask_mod is noop_mask):
        return sparse, score_mod

    def masked(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        block = b, h, _divided(i, rows), _divided(j, columns)  # a dimension of one broadcasts, as indices are clamped
        is_full, is_listed = None if full is None else full[block], listed[block] if sparse is None else None
        # It may write to its arguments, as in `i += offset`.
        seen = mask_mod(b, h, i, j) if score_mod is None else mask_mod(*[each.clone() for each in (b, h, i, j)])
        seen = torch.full_like(b, seen, dtype=torch.bool) if isinstance(seen, bool) else seen
        seen = seen if is_full is None else seen | is_full
        seen = seen if is_listed is None else seen & is_listed
        return torch.where(seen, score if score_mod is None else score_mod(score, b, h, i, j), -math.inf)

    return sparse, masked


def _divided(index: Tensor, size: int) -> Tensor:
    """By a shift where it can, from which a compiler sees that a whole tile has one result."""
    return index // size if size & (size - 1) else index >> (size.bit_length() - 1)


def _dense(counts: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Lists of key blocks, as a bool tensor that broadcasts to `shape`."""
    own, columns = (*[1] * (4 - indices.ndim), *indices.shape[:-1]), shape[3]
    if len(own) != 3 or own[2] < shape[2] or any(a != 1 and a != b for a, b in zip(own[:2], shape, strict=False)):
        raise ValueError(
            f"block_mask has lists for {list(own)}, not for {list(shape[:3])} (batch, heads, query blocks)"
        )
    in_use = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    # One more column takes the entries that are not in use, or not in range.
    places = torch.where(in_use, indices, columns).long().clamp(-1, columns) % (columns + 1)
    dense = torch.zeros(*indices.shape[:-1], columns + 1, dtype=torch.bool, device=indices.device)
    return dense.scatter(-1, places, True).view(*own, columns + 1)[:, :, : shape[2], :columns]


def _sparse(blocks: Tensor, sizes: tuple[int, int], lengths: tuple[int, int]) -> BlockSparseMask | None:
    """Large blocks are cut up. Small ones are of no use to the kernels."""
    parts = []
    for dim, size, length in zip((2, 3), sizes, lengths, strict=True):
        part = size if size <= MAX_SPARSE_BLOCK else math.gcd(size, MAX_SPARSE_BLOCK)
        if part < MIN_SPARSE_BLOCK:
            return None
        if part != size:
            owners = torch.arange(ceil_div(length, part), device=blocks.device) // (size // part)
            blocks = blocks.index_select(dim, owners)
        parts.append(part)
    return BlockSparseMask(blocks, (parts[0], parts[1]))
