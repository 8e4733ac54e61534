"""What happens to a tile of scaled products before the softmax, and which weights dropout keeps after it."""

import math

import torch
from torch import Tensor

from attn.backends.reference.blocks import hide_blocks_
from attn.backends.reference.bundle import Band, Bundle
from attn.core.dropout import MIX_1, MIX_2, Dropout
from attn.scores.evaluate import modified

_WORD = 0xFFFFFFFF
_SIGN_BIT = -(1 << 31)


def cap_(scores: Tensor, softcap: float) -> Tensor:
    return scores.div_(softcap).tanh_().mul_(softcap)


def add_biases_(scores: Tensor, bundle: Bundle, rows: range, keys: range) -> Tensor:
    mask = bundle.problem.mask
    for bias in (mask.bias, mask.second_bias):
        if bias is not None:
            scores += bundle.read_tile(bias, rows, keys)
    if mask.slopes is not None:
        slopes = bundle.read_heads(mask.slopes[bundle.numbers(bundle.sequences).flatten()])
        distances = (_diagonals(rows, keys, scores.device) - bundle.band.offset).abs_()
        scores.addcmul_(slopes.to(scores.dtype), distances.to(scores.dtype), value=-1)
    return scores


def modify_and_mask_(scores: Tensor, bundle: Bundle, rows: range, keys: range) -> Tensor:
    """With a score function the result is a new tile, and `scores` is left as it was."""
    score_mod, keep = bundle.problem.score_mod, bundle.problem.mask.keep
    if score_mod is not None:
        scores = modified(score_mod, scores, indices_of(bundle, rows, keys))
    if keep is not None:
        scores.masked_fill_(~bundle.read_tile(keep, rows, keys), -math.inf)
    hide_blocks_(scores, bundle, rows, keys)
    mask_edges_(scores, bundle.band, rows, keys)
    return scores


def indices_of(bundle: Bundle, rows: range, keys: range) -> tuple[Tensor, ...]:
    """A score function's b, h, i and j."""
    heads = bundle.read_heads(bundle.positions(range(math.prod(bundle.problem.query.shape[2:4]))))
    sequences = bundle.numbers(bundle.sequences).view(-1, 1, 1, 1, 1)
    return sequences, heads, bundle.positions(rows)[:, None], bundle.positions(keys)


def _diagonals(rows: range, keys: range, device: torch.device) -> Tensor:
    """j - i."""
    i, j = (torch.arange(span.start, span.stop, dtype=torch.int32, device=device) for span in (rows, keys))
    return j - i[:, None]


def mask_edges_(scores: Tensor, band: Band, rows: range, keys: range) -> None:
    """Touches only the keys that some of the rows cannot see."""
    if early := range(keys.start, min(keys.stop, rows[-1] + band.lowest)):
        scores[..., : len(early)].masked_fill_(_diagonals(rows, early, scores.device) < band.lowest, -math.inf)
    if late := range(max(keys.start, rows[0] + band.highest + 1), keys.stop):
        scores[..., -len(late) :].masked_fill_(_diagonals(rows, late, scores.device) > band.highest, -math.inf)


class DropoutTiles:
    """The rule of `attn.core.dropout` for one bundle. Words are mixed in int64, since torch lacks unsigned shifts."""

    def __init__(self, bundle: Bundle, dropout: Dropout) -> None:
        heads = math.prod(bundle.problem.query.shape[2:4])
        batch = bundle.numbers(bundle.batch).view(-1, 1, 1, 1, 1)
        stream = batch * heads + bundle.read_heads(bundle.numbers(slice(0, heads)))
        self._bundle, self._dropout, self._stream = bundle, dropout, stream

    def kept(self, rows: range, keys: range) -> Tensor:
        bundle = self._bundle
        row = bundle.numbers(bundle.row_index(rows)).view(-1, 1, 1, len(rows), 1)
        column = bundle.numbers(bundle.column_index(keys)).view(-1, 1, 1, 1, len(keys))
        return dropout_keeps(self._dropout, self._stream, row, column)


def dropout_keeps(dropout: Dropout, stream: Tensor, row: Tensor, column: Tensor) -> Tensor:
    seed = dropout.seed.reshape(())
    row_seed, column_seed = _mix((seed & _WORD) + stream), _mix((seed >> 32) + stream)
    product = (_mix(row_seed ^ row) | 1).int() * (_mix(column_seed + column) | 1).int()
    # Flipping the sign bit turns the unsigned comparison into a signed one.
    return product.bitwise_xor_(_SIGN_BIT) >= (dropout.threshold << 16) + _SIGN_BIT


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = ((x ^ (x >> 16)) * MIX_1) & _WORD
    x = ((x ^ (x >> 15)) * MIX_2) & _WORD
    return x ^ (x >> 16)
