"""A FunctionMask's and a BlockSparseMask's blocks: which keys a block of rows visits, and which scores they hide."""

import math

import torch
from torch import Tensor

from attn.backends.reference.bundle import Bundle, split
from attn.core.mask import FULL, HIDDEN, RULE_BLOCK

SHORTEST_GAP = 64  # fewer hidden keys than this cost less than one more tile


def visited_keys(bundle: Bundle, rows: range) -> list[range]:
    """Tiles that hold every key which one of `rows` sees."""
    mask, keys = bundle.problem.mask, bundle.band.keys_of(rows)
    if not mask.by_blocks or not _host_may_read(bundle):
        return split(keys, bundle.keys_per_tile)
    positions = bundle.positions(keys)
    seen = torch.ones_like(positions, dtype=torch.bool)
    for blocks, height, width in _grids(bundle):
        strip = _own(bundle, _covering(blocks, -2, rows, height)) != HIDDEN
        seen &= _at(strip.flatten(0, -2).any(0), 0, positions // width)
    found = positions[seen].cpu()
    runs = found.tensor_split((found.diff() > SHORTEST_GAP).nonzero().flatten() + 1) if len(found) else ()
    return [tile for run in runs for tile in split(range(int(run[0]), int(run[-1]) + 1), bundle.keys_per_tile)]


def hide_blocks_(scores: Tensor, bundle: Bundle, rows: range, keys: range) -> None:
    for blocks, height, width in _grids(bundle):
        own = _own(bundle, _covering(_covering(blocks, -2, rows, height), -1, keys, width))
        if _host_may_read(bundle) and (own == FULL).all():
            continue
        i, j = bundle.positions(rows), bundle.positions(keys)
        by_row = _at(own, -2, i // height - rows.start // height)
        if by_row.dtype is torch.bool:
            seen = _at(by_row, -1, j // width - keys.start // width)
        else:
            assert bundle.problem.mask.rule_bitmaps is not None
            words = bundle.problem.mask.rule_bitmaps[by_row, 0, i[:, None] % RULE_BLOCK]
            seen = _bits(words).narrow(-1, keys.start % RULE_BLOCK, len(keys))
        scores.masked_fill_(~seen, -math.inf)


def _grids(bundle: Bundle) -> list[tuple[Tensor, int, int]]:
    """Each mask as [sequence, group, head, query block, key block], with the rows and columns of a block."""
    mask, grids = bundle.problem.mask, []
    if mask.rule_blocks is not None:
        heads = (1, 1) if mask.rule_blocks.shape[1] == 1 else bundle.problem.query.shape[2:4]
        grids.append((mask.rule_blocks.unflatten(1, heads), RULE_BLOCK, RULE_BLOCK))
    if mask.sparse_blocks is not None:
        grids.append((mask.sparse_blocks, mask.sparse_rows, mask.sparse_columns))
    return grids


def _own(bundle: Bundle, blocks: Tensor) -> Tensor:
    blocks = blocks[:, bundle.groups] if blocks.shape[1] > 1 else blocks
    blocks = blocks[:, :, bundle.heads] if blocks.shape[2] > 1 else blocks
    return blocks[bundle.numbers(bundle.sequences).flatten()] if blocks.shape[0] > 1 else blocks


def _covering(blocks: Tensor, dim: int, span: range, size: int) -> Tensor:
    return (
        blocks
        if blocks.shape[dim] == 1
        else blocks.narrow(dim, span[0] // size, span[-1] // size - span[0] // size + 1)
    )


def _at(blocks: Tensor, dim: int, indices: Tensor) -> Tensor:
    return blocks if blocks.shape[dim] == 1 else blocks.index_select(dim, indices)


def _bits(words: Tensor) -> Tensor:
    """[..., n] words as [..., 64 n] flags. Bytes are eight times as quick to work on."""
    places = 1 << torch.arange(8, dtype=torch.uint8, device=words.device)
    octets = words.flatten().view(torch.uint8)[:, None]
    return (octets & places).bool().view(*words.shape[:-1], -1)


def _host_may_read(bundle: Bundle) -> bool:
    """A CUDA graph must serve whatever blocks it is replayed with, so there every tile is visited and masked."""
    return not (bundle.problem.query.is_cuda and torch.cuda.is_current_stream_capturing())
