"""The forward and backward passes. Blocks are [sequence, group, head, token, feature] in float32 or float64."""

import math
from typing import Literal

import torch
from torch import Tensor

from attn.backends.reference.bundle import Bundle
from attn.backends.reference.plan import bundles
from attn.backends.reference.scores import DropoutTiles, bias_and_mask_, cap_
from attn.core.problem import Coefficients, Gradients, Outputs, Problem, Upstream
from attn.core.quantized import decode


def forward(problem: Problem, outputs: Outputs) -> None:
    with torch.no_grad():
        fill_as_empty(problem, outputs)  # bundles leave out the rows that see no key
        for bundle in bundles(problem):
            _forward_bundle(bundle, outputs)


def fill_as_empty(problem: Problem, outputs: Outputs) -> None:
    outputs.out.zero_()
    if outputs.lse is not None:
        outputs.lse.fill_(-math.inf)
        if problem.sinks is not None:
            outputs.lse.copy_(problem.sinks.view(*problem.query.shape[2:4], 1))
    if outputs.lse_residual is not None:
        outputs.lse_residual.zero_()


def backward(problem: Problem, saved: Outputs, upstream: Upstream, gradients: Gradients) -> None:
    with torch.no_grad():
        gradients.dq.zero_()
        gradients.delta.zero_()
        if upstream.dlse is not None:
            gradients.delta.sub_(upstream.dlse)

        # A gradient that several bundles or tiles add to is summed at full precision and rounded once.
        dtype, dbias = _working_dtype(problem), gradients.dbias
        full_bias = (problem.query.shape[0], *problem.query.shape[2:4], problem.query.shape[1], problem.key_capacity)
        sums = gradients._replace(
            dk=_zeroed(gradients.dk, dtype, widen=problem.mask.keys_overlap),
            dv=_zeroed(gradients.dv, dtype, widen=problem.mask.keys_overlap),
            dbias=None if dbias is None else _zeroed(dbias, dtype, widen=dbias.numel() < math.prod(full_bias)),
        )
        for bundle in bundles(problem):
            _backward_bundle(bundle, saved, upstream, sums)
        for gradient, total in zip(gradients, sums, strict=True):
            if gradient is not None and total is not None and total is not gradient:
                gradient.copy_(total)


def _forward_bundle(bundle: Bundle, outputs: Outputs) -> None:
    problem, dropout = bundle.problem, bundle.problem.dropout
    operands = _Operands(bundle)
    dropout_tiles = DropoutTiles(bundle, dropout) if dropout else None

    for rows in bundle.row_blocks():
        query = operands.scaled_query(rows)
        out = query.new_zeros(*query.shape[:-1], operands.value.shape[-1])
        # The maximum starts at the lowest finite number, so a masked tile never computes -inf - -inf.
        maximum = query.new_full((*query.shape[:-1], 1), torch.finfo(query.dtype).min)
        total = torch.zeros_like(maximum)
        if problem.sinks is not None:
            sinks = bundle.read_heads(problem.sinks)
            maximum = torch.maximum(maximum, sinks)
            total = (sinks - maximum).exp_()

        for keys in bundle.key_blocks(rows):
            scores = operands.dots(query, "key", keys)
            if problem.softcap is not None:
                cap_(scores, problem.softcap)
            bias_and_mask_(scores, bundle, rows, keys)
            previous, maximum = maximum, torch.maximum(maximum, scores.amax(-1, keepdim=True))
            weights = _exp_(scores.sub_(maximum))
            decay = _exp_(previous.sub_(maximum))
            total = weights.sum(-1, keepdim=True).addcmul_(total, decay)
            if dropout_tiles:
                weights *= dropout_tiles.kept(rows, keys)
            operands.add_to_rows(out.mul_(decay), weights, operands.value, keys)

        empty = total == 0
        out /= total.masked_fill(empty, 1)
        bundle.write_rows(outputs.out, rows, out.mul_(dropout.keep_scale) if dropout else out)
        if outputs.lse is not None:
            log_total = total.log_()
            lse = maximum + log_total
            bundle.write_rows(_as_rows(outputs.lse), rows, lse)
            if outputs.lse_residual is not None:
                residual = ((maximum - lse) + log_total).masked_fill_(empty, 0)
                bundle.write_rows(_as_rows(outputs.lse_residual), rows, residual)


def _backward_bundle(bundle: Bundle, saved: Outputs, upstream: Upstream, gradients: Gradients) -> None:
    assert saved.lse is not None
    problem, dropout = bundle.problem, bundle.problem.dropout
    operands = _Operands(bundle)
    dropout_tiles = DropoutTiles(bundle, dropout) if dropout else None
    dk, dv = operands.key.new_zeros(operands.key.shape), operands.value.new_zeros(operands.value.shape)

    for rows in bundle.row_blocks():
        query, dout = operands.scaled_query(rows), operands.rows(upstream.dout, rows)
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

        for keys in bundle.key_blocks(rows):
            scores, cap_slope = operands.dots(query, "key", keys), None
            if problem.softcap is not None:
                cap_slope = 1 - (cap_(scores, problem.softcap) / problem.softcap).square_()
            bias_and_mask_(scores, bundle, rows, keys).sub_(lse)
            # Another backend's LSE may lie a rounding below a huge score, by more than the exponential can bear.
            weights = _exp_((scores if residual is None else scores.sub_(residual)).clamp_(max=0))

            dweights, kept_weights = operands.dots(dout, "value", keys), weights
            if dropout_tiles:
                kept = dropout_tiles.kept(rows, keys).to(weights.dtype)
                dweights, kept_weights = dweights.mul_(kept), kept.mul_(weights)
            operands.add_to_keys(dv, kept_weights, dout, keys)

            dscores = dweights.sub_(delta).mul_(weights)
            if gradients.dbias is not None:
                bundle.add_to_tile(gradients.dbias, rows, keys, dscores)
            if cap_slope is not None:
                dscores *= cap_slope
            operands.add_to_rows(dq, dscores, operands.key, keys)
            operands.add_to_keys(dk, dscores, query, keys)

        bundle.write_rows(gradients.dq, rows, dq.mul_(problem.scale))

    bundle.add_to_keys(gradients.dk, dk.unflatten(0, operands.kv_heads))
    bundle.add_to_keys(gradients.dv, dv.unflatten(0, operands.kv_heads))


class _Operands:
    """A bundle's K and V as [KV head, key, feature], and the three products that the passes need.

    Query heads that share a KV head become more rows of its product. Every product writes in place, which
    autocast leaves alone.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._dtype = _working_dtype(bundle.problem)
        self._first_key = bundle.keys.start
        key = self._numbers(bundle.problem.key, bundle.problem.key_coefficients)
        value = self._numbers(bundle.problem.value, bundle.problem.value_coefficients)
        self.kv_heads = key.shape[:3]
        self._tiles: dict[str, Tensor] = {}  # a CPU's allocator would fault every large tile's pages in anew
        self.key, self.value = (self._copy(tensor).flatten(0, 2) for tensor in (key, value))

    def rows(self, tensor: Tensor, rows: range) -> Tensor:
        return self._copy(self._bundle.read_rows(tensor, rows))

    def scaled_query(self, rows: range) -> Tensor:
        problem = self._bundle.problem
        return self.rows(problem.query, rows).mul_(problem.scale)

    def dots(self, block: Tensor, name: Literal["key", "value"], keys: range) -> Tensor:
        """block @ K.T or block @ V.T, which the next product with the same one overwrites."""
        rows, per_key = math.prod(block.shape[:-1]), self.key if name == "key" else self.value
        if name not in self._tiles:  # the first block of rows is the tallest
            self._tiles[name] = block.new_empty(rows * min(self._bundle.keys_per_tile, per_key.shape[1]))
        tile = self._tiles[name][: rows * len(keys)].view(*block.shape[:-1], len(keys))
        torch.bmm(self._merged(block), self._cut(per_key, keys).mT, out=self._merged(tile))
        return tile

    def add_to_rows(self, block: Tensor, tile: Tensor, per_key: Tensor, keys: range) -> None:
        """block += tile @ per_key"""
        self._merged(block).baddbmm_(self._merged(tile), self._cut(per_key, keys))

    def add_to_keys(self, per_key: Tensor, tile: Tensor, block: Tensor, keys: range) -> None:
        """per_key += tile.T @ block"""
        self._cut(per_key, keys).baddbmm_(self._merged(tile).mT, self._merged(block))

    def _numbers(self, tensor: Tensor, coefficients: Coefficients | None) -> Tensor:
        read = self._bundle.read_keys
        if coefficients is None:
            return read(tensor)
        scale, shift = coefficients
        return decode(read(tensor), read(scale), None if shift is None else read(shift), self._dtype)

    def _copy(self, block: Tensor) -> Tensor:
        return block.to(self._dtype, memory_format=torch.contiguous_format, copy=True)

    def _merged(self, block: Tensor) -> Tensor:
        return block.view(self.key.shape[0], -1, block.shape[-1])

    def _cut(self, per_key: Tensor, keys: range) -> Tensor:
        return per_key.narrow(1, keys.start - self._first_key, len(keys))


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
