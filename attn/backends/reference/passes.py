"""The forward and backward passes. Blocks are [sequence, group, head, token, feature] in float32 or float64."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from attn.backends.reference.blocks import visited_keys
from attn.backends.reference.bundle import Bundle
from attn.backends.reference.plan import bundles
from attn.backends.reference.scores import DropoutTiles, add_biases_, cap_, indices_of, modify_and_mask_
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem
from attn.core.quantized import decode, features_in
from attn.scores.evaluate import backpropagated

MOST_FEATURES = 1 << 20  # of a head's K and V together that the forward pass holds in the working dtype
LONGEST_TILE = 2048  # keys: a CPU's matrix product may add them one by one, and its error grows with their number
TILES_PER_RUN = 32  # runs are summed apart, for the same reason

Operand = Literal["key", "value"]


def forward(problem: Problem, outputs: Outputs) -> None:
    with torch.no_grad(), torch.autocast(problem.query.device.type, enabled=False):
        planned = list(bundles(problem))  # which checks the tables, before anything is written
        fill_as_empty(problem, outputs)  # bundles leave out the rows that see no key
        for bundle in planned:
            _forward_bundle(bundle, outputs)


def fill_as_empty(problem: Problem, outputs: Outputs) -> None:
    outputs.out.zero_()
    if outputs.lse is not None:
        outputs.lse.fill_(-math.inf)
        if problem.sinks is not None:
            outputs.lse.copy_(problem.sinks.view(*problem.query.shape[2:4], 1))
    if outputs.lse_residual is not None:
        outputs.lse_residual.zero_()


def backward(problem: Problem, saved: Outputs, output_gradients: OutputGradients, gradients: Gradients) -> None:
    with torch.no_grad(), torch.autocast(problem.query.device.type, enabled=False):
        for gradient in (gradients.dq, gradients.delta, *gradients.dcaptured):
            if gradient is not None:
                gradient.zero_()
        if output_gradients.dlse is not None:
            gradients.delta.sub_(output_gradients.dlse)

        # A gradient that several bundles or tiles add to is summed at full precision and rounded once.
        dtype, dbias = _working_dtype(problem), gradients.dbias
        full_bias = (problem.query.shape[0], *problem.query.shape[2:4], problem.query.shape[1], problem.key_capacity)
        sums = gradients._replace(
            dk=_zeroed(gradients.dk, dtype, widen=problem.mask.keys_overlap),
            dv=_zeroed(gradients.dv, dtype, widen=problem.mask.keys_overlap),
            dbias=None if dbias is None else _zeroed(dbias, dtype, widen=dbias.numel() < math.prod(full_bias)),
        )
        for bundle in bundles(problem):
            _backward_bundle(bundle, saved, output_gradients, sums)
        for gradient, total in ((gradients.dk, sums.dk), (gradients.dv, sums.dv), (dbias, sums.dbias)):
            if gradient is not None and total is not None and total is not gradient:
                gradient.copy_(total)


class _Sums(NamedTuple):
    """The online softmax of a block of rows. `total` and `out` are relative to `row_max`."""

    row_max: Tensor
    total: Tensor
    out: Tensor


def _forward_bundle(bundle: Bundle, outputs: Outputs) -> None:
    problem, dropout = bundle.problem, bundle.problem.dropout
    features = problem.query.shape[-1] + features_in(problem.value)
    longest = LONGEST_TILE if problem.query.is_cpu else 16 * LONGEST_TILE  # an accelerator pays by the launch
    bundle = bundle._replace(keys_per_tile=min(bundle.keys_per_tile, longest))
    operands = _Operands(bundle, hold=len(bundle.row_blocks()) > 1 and len(bundle.keys) * features <= MOST_FEATURES)
    dropout_tiles = DropoutTiles(bundle, dropout) if dropout else None

    def summed(query: Tensor, rows: range, run: list[range], row_max: Tensor) -> _Sums:
        total, out = torch.zeros_like(row_max), query.new_zeros(*query.shape[:-1], features_in(problem.value))
        for keys in run:
            scores = operands.dots(query, "key", keys)
            if problem.softcap is not None:
                cap_(scores, problem.softcap)
            scores = modify_and_mask_(add_biases_(scores, bundle, rows, keys), bundle, rows, keys)
            previous, row_max = row_max, torch.maximum(row_max, scores.amax(-1, keepdim=True))
            weights = _exp_(scores.sub_(row_max))
            decay = _exp_(previous - row_max)
            total = weights.sum(-1, keepdim=True).addcmul_(total, decay)
            if dropout_tiles:
                weights *= dropout_tiles.kept(rows, keys)
            out = operands.weighted_sum(weights, "value", keys).addcmul_(out, decay)
        return _Sums(row_max, total, out)

    for rows in bundle.row_blocks():
        query, tiles = operands.scaled_query(rows), visited_keys(bundle, rows)
        # The row max starts at the lowest finite number, so a masked tile never computes -inf - -inf.
        row_max = query.new_full((*query.shape[:-1], 1), torch.finfo(query.dtype).min)
        sinks = None if problem.sinks is None else bundle.read_heads(problem.sinks)
        if sinks is not None:
            row_max = torch.maximum(row_max, sinks)

        row_max, total, out = summed(query, rows, tiles[:TILES_PER_RUN], row_max)
        for first in range(TILES_PER_RUN, len(tiles), TILES_PER_RUN):
            run = summed(query, rows, tiles[first : first + TILES_PER_RUN], row_max)
            decay = _exp_(row_max - run.row_max)
            row_max, total, out = run.row_max, run.total.addcmul_(total, decay), run.out.addcmul_(out, decay)
        if sinks is not None:
            total += (sinks - row_max).exp_()

        empty = total == 0
        out /= total.masked_fill(empty, 1)
        bundle.write_rows(outputs.out, rows, out.mul_(dropout.keep_scale) if dropout else out)
        if outputs.lse is not None:
            log_total = total.log_()
            lse = row_max + log_total
            bundle.write_rows(_as_rows(outputs.lse), rows, lse)
            if outputs.lse_residual is not None:
                residual = ((row_max - lse) + log_total).masked_fill_(empty, 0)
                bundle.write_rows(_as_rows(outputs.lse_residual), rows, residual)


def _backward_bundle(bundle: Bundle, saved: Outputs, output_gradients: OutputGradients, gradients: Gradients) -> None:
    assert saved.lse is not None
    problem, dropout = bundle.problem, bundle.problem.dropout
    operands = _Operands(bundle, hold=True)  # dK and dV are as large
    dropout_tiles = DropoutTiles(bundle, dropout) if dropout else None
    dk, dv = (torch.zeros_like(operands.read(name, bundle.keys)) for name in ("key", "value"))

    for rows in bundle.row_blocks():
        query, dout = operands.scaled_query(rows), operands.rows(output_gradients.dout, rows)
        dq = torch.zeros_like(query)
        delta = (dout * bundle.read_rows(saved.out, rows)).sum(-1, keepdim=True, dtype=query.dtype)
        delta += bundle.read_rows(_as_rows(gradients.delta), rows)
        bundle.write_rows(_as_rows(gradients.delta), rows, delta)
        if dropout:
            dout *= dropout.keep_scale

        # A loss that meets an LSE of -inf may send back NaN, which must not reach the keys.
        lse = bundle.read_rows(_as_rows(saved.lse), rows)
        empty = lse == -math.inf
        lse, delta = lse.masked_fill(empty, math.inf), delta.masked_fill_(empty, 0)
        residual = None if saved.lse_residual is None else bundle.read_rows(_as_rows(saved.lse_residual), rows)

        for keys in visited_keys(bundle, rows):
            scores, cap_slope = operands.dots(query, "key", keys), None
            if problem.softcap is not None:
                cap_slope = 1 - (cap_(scores, problem.softcap) / problem.softcap).square_()
            unmodified = add_biases_(scores, bundle, rows, keys)
            scores = modify_and_mask_(unmodified, bundle, rows, keys).sub_(lse)
            # Another backend's LSE may lie a rounding below a huge score, by more than the exponential can bear.
            weights = _exp_((scores if residual is None else scores.sub_(residual)).clamp_(max=0))

            dweights, kept_weights = operands.dots(dout, "value", keys), weights
            if dropout_tiles:
                kept = dropout_tiles.kept(rows, keys).to(weights.dtype)
                dweights, kept_weights = dweights.mul_(kept), kept.mul_(weights)
            operands.add_to_keys(dv, kept_weights, dout, keys)

            dscores = dweights.sub_(delta).mul_(weights)
            if problem.score_mod is not None:
                indices, seen = indices_of(bundle, rows, keys), weights != 0
                dscores = backpropagated(problem.score_mod, unmodified, indices, dscores, seen, gradients.dcaptured)
            if gradients.dbias is not None:
                bundle.add_to_tile(gradients.dbias, rows, keys, dscores)
            if cap_slope is not None:
                dscores *= cap_slope
            dq += operands.weighted_sum(dscores, "key", keys)
            operands.add_to_keys(dk, dscores, query, keys)

        bundle.write_rows(gradients.dq, rows, dq.mul_(problem.scale))

    bundle.add_to_keys(gradients.dk, dk)
    bundle.add_to_keys(gradients.dv, dv)


class _Operands:
    """A bundle's Q, K and V in the working dtype, and the three products that the passes need.

    K and V are read a tile at a time, or with `hold` once for all blocks of rows. Query heads that share a KV head
    become more rows of its product. Every product is told where to write, which autocast leaves alone.
    """

    def __init__(self, bundle: Bundle, hold: bool) -> None:
        self._bundle = bundle
        self._dtype = _working_dtype(bundle.problem)
        self._first_key = bundle.keys.start
        self._tiles: dict[str, Tensor] = {}  # a CPU's allocator would fault every large tile's pages in anew
        self._held = {"key": self._load("key", bundle.keys), "value": self._load("value", bundle.keys)} if hold else {}

    def rows(self, tensor: Tensor, rows: range) -> Tensor:
        block = self._bundle.read_rows(tensor, rows)
        return block.to(self._dtype, memory_format=torch.contiguous_format, copy=True)

    def scaled_query(self, rows: range) -> Tensor:
        problem = self._bundle.problem
        return self.rows(problem.query, rows).mul_(problem.scale)

    def read(self, name: Operand, keys: range) -> Tensor:
        return self._cut(self._held[name], keys) if self._held else self._load(name, keys)

    def dots(self, block: Tensor, name: Operand, keys: range) -> Tensor:
        """block @ K.T or block @ V.T, which the next product with the same one overwrites."""
        rows, per_key = math.prod(block.shape[:-1]), self.read(name, keys).flatten(0, 2)
        if name not in self._tiles:  # the first block of rows is the tallest
            self._tiles[name] = block.new_empty(rows * min(self._bundle.keys_per_tile, len(self._bundle.keys)))
        tile = self._tiles[name][: rows * len(keys)].view(*block.shape[:-1], len(keys))
        torch.bmm(_merged(block, per_key), per_key.mT, out=_merged(tile, per_key))
        return tile

    def weighted_sum(self, tile: Tensor, name: Operand, keys: range) -> Tensor:
        """tile @ K or tile @ V. From zero, since `baddbmm_` may add each key in turn to a sum that is already large."""
        per_key = self.read(name, keys).flatten(0, 2)
        block = tile.new_empty(*tile.shape[:-1], per_key.shape[-1])
        torch.bmm(_merged(tile, per_key), per_key, out=_merged(block, per_key))
        return block

    def add_to_keys(self, gradient: Tensor, tile: Tensor, block: Tensor, keys: range) -> None:
        """gradient += tile.T @ block"""
        per_key = self._cut(gradient.flatten(0, 2), keys)
        per_key.baddbmm_(_merged(tile, per_key).mT, _merged(block, per_key))

    def _load(self, name: Operand, keys: range) -> Tensor:
        problem, read = self._bundle.problem, self._bundle.read_keys
        block = read(problem.key if name == "key" else problem.value, keys)
        if coefficients := problem.key_coefficients if name == "key" else problem.value_coefficients:
            scale, shift, _ = coefficients
            block = decode(block, read(scale, keys), None if shift is None else read(shift, keys), self._dtype)
        return block.to(self._dtype, memory_format=torch.contiguous_format, copy=True)

    def _cut(self, per_key: Tensor, keys: range) -> Tensor:
        return per_key.narrow(-2, keys.start - self._first_key, len(keys))


def _merged(block: Tensor, per_key: Tensor) -> Tensor:
    """[KV head, row, feature], for a product with `per_key`."""
    return block.view(per_key.shape[0], -1, block.shape[-1])


def _exp_(exponents: Tensor) -> Tensor:
    """On a CPU `exp` takes five to ten times as long where it underflows, as at every masked score; `exp2` does not."""
    return exponents.mul_(math.log2(math.e)).exp2_()


def _working_dtype(problem: Problem) -> torch.dtype:
    return torch.promote_types(problem.query.dtype, torch.float32)


def _as_rows(per_row: Tensor) -> Tensor:
    """[B, G, H, Mq] in the query's layout, with one feature."""
    return per_row.movedim(3, 1).unsqueeze(-1)


def _zeroed(gradient: Tensor, dtype: torch.dtype, widen: bool) -> Tensor:
    if widen and gradient.dtype.itemsize < dtype.itemsize:
        return torch.zeros_like(gradient, dtype=dtype)
    return gradient.zero_()
