"""Both passes under a `TopKMask`. Each row gathers its keys, so blocks are [row, lane, head or key, feature].

A lane is a run of query heads that share both a KV head and a list.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attn.backends.reference.plan import budget_for, refuse_capture
from attn.backends.reference.scores import cap_, dropout_keeps
from attn.core.problem import Coefficients, Gradients, OutputGradients, Outputs, Problem
from attn.core.quantized import decode, features_in
from attn.core.scatter import add_at


def forward(problem: Problem, outputs: Outputs) -> None:
    with torch.no_grad(), torch.autocast(problem.query.device.type, enabled=False):
        for block in _blocks(problem):
            scores, _ = block.scores(block.read(problem.query), block.gather(problem.key, problem.key_coefficients))
            if problem.sinks is not None:
                scores = torch.cat([scores, problem.sinks[block.head].expand(*scores.shape[:-1], 1)], -1)
            maximum = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
            weights = scores.sub_(maximum).exp_()
            total = weights.sum(-1, keepdim=True)
            weights = block.dropped(weights[..., : block.seen.shape[-1]])
            out = weights @ block.gather(problem.value, problem.value_coefficients)
            block.write(outputs.out, out.div_(total.masked_fill(total == 0, 1)))
            lse = maximum + total.log()
            if outputs.lse is not None:
                block.write(_as_rows(outputs.lse), lse)
            if outputs.lse_residual is not None:
                block.write(_as_rows(outputs.lse_residual), ((maximum - lse) + total.log()).masked_fill_(total == 0, 0))


def backward(problem: Problem, saved: Outputs, output_gradients: OutputGradients, gradients: Gradients) -> None:
    assert saved.lse is not None
    with torch.no_grad(), torch.autocast(problem.query.device.type, enabled=False):
        shared = [each for each in (gradients.dk, gradients.dv, gradients.dbias) if each is not None]
        dk, dv, *dbias = sums = [torch.zeros_like(each, dtype=saved.lse.dtype) for each in shared]
        for block in _blocks(problem):
            query, key, dout = block.read(problem.query), block.gather(problem.key), block.read(output_gradients.dout)
            delta = (dout * block.read(saved.out)).sum(-1, keepdim=True)
            if output_gradients.dlse is not None:
                delta -= block.read(_as_rows(output_gradients.dlse))
            block.write(_as_rows(gradients.delta), delta)

            scores, cap_slope = block.scores(query, key)
            lse = block.read(_as_rows(saved.lse))
            empty = lse == -math.inf  # a loss that meets such an LSE may send back NaN
            scores -= lse.masked_fill(empty, math.inf)
            if saved.lse_residual is not None:
                scores -= block.read(_as_rows(saved.lse_residual))
            weights = scores.clamp_(max=0).exp_()
            dscores = (block.dropped(dout @ block.gather(problem.value).mT) - delta.masked_fill(empty, 0)) * weights

            for total in dbias:
                add_at(total, block.dense_index(total), dscores.masked_fill(~block.seen, 0))
            dscores *= cap_slope * problem.scale
            block.write(gradients.dq, dscores @ key)
            block.scatter(dk, dscores.mT @ query)
            block.scatter(dv, block.dropped(weights).mT @ dout)
        for gradient, total in zip(shared, sums, strict=True):
            gradient.copy_(total)


class _Block:
    """Some query rows and their keys. Every index broadcasts against the scores, [row, lane, head, key]."""

    def __init__(self, problem: Problem, places: Tensor) -> None:
        self._problem, mask = problem, problem.mask
        assert mask.indices is not None
        self._dtype = torch.promote_types(problem.query.dtype, torch.float32)
        self._batch, self._row, self._sequence, first_column, keys, self._diagonal = places[..., None, None, None]
        groups, self._heads = problem.query.shape[2:4]
        self.head = torch.arange(groups * self._heads, device=places.device).view(-1, problem.sharing_a_list, 1)

        leader = self.head[:, 0]
        lists = leader * mask.indices.shape[3] // (groups * self._heads)
        listed = mask.indices[self._batch[..., 0], self._row[..., 0], 0, lists].long()
        in_band = (listed >= self._diagonal - mask.left) & (listed <= self._diagonal + mask.right)
        self.seen = (listed >= 0) & (listed < keys) & in_band
        self._key = listed * self.seen
        self._column = (first_column + listed) * self.seen

        outer, inner = self._batch, self._column
        if mask.block_tables is not None:
            outer = mask.block_tables[self._sequence, inner // mask.page_size] * self.seen
            inner = inner % mask.page_size
        self._slots = outer[:, :, 0], inner[:, :, 0], leader // self._heads, leader % self._heads // problem.sharing

    def read(self, tensor: Tensor) -> Tensor:
        rows = tensor[self._batch.flatten(), self._row.flatten()]
        return rows.reshape(len(rows), *self.head.shape[:2], -1).to(self._dtype)

    def write(self, tensor: Tensor, block: Tensor) -> None:
        tensor[self._batch.flatten(), self._row.flatten()] = block.reshape(-1, *tensor.shape[2:]).to(tensor.dtype)

    def gather(self, tensor: Tensor, coefficients: Coefficients | None = None) -> Tensor:
        """An entry that is no key gets zeros: a weight of 0 would not remove a NaN."""
        block = tensor[self._slots]
        if coefficients is not None:
            scale, shift, _ = coefficients
            block = decode(block, scale[self._slots], None if shift is None else shift[self._slots], self._dtype)
        return block.to(self._dtype).masked_fill_(~self.seen.mT, 0)

    def scatter(self, gradient: Tensor, block: Tensor) -> None:
        add_at(gradient, self._slots, block.masked_fill_(~self.seen.mT, 0))

    def scores(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor | float]:
        """With the slope of the softcap."""
        problem, mask = self._problem, self._problem.mask
        scores = (query * problem.scale) @ key.mT
        cap_slope = 1.0 if problem.softcap is None else 1 - (cap_(scores, problem.softcap) / problem.softcap).square_()
        for bias in (mask.bias, mask.second_bias):
            if bias is not None:
                scores += bias[self.dense_index(bias)]
        if mask.slopes is not None:
            scores -= mask.slopes[self._sequence, self.head].to(self._dtype) * (self._diagonal - self._key).abs()
        seen = self.seen if mask.keep is None else self.seen & mask.keep[self.dense_index(mask.keep)]
        return scores.masked_fill_(~seen, -math.inf), cap_slope

    def dense_index(self, dense: Tensor) -> tuple[Tensor, ...]:
        index = self._batch, self.head // self._heads, self.head % self._heads, self._row, self._column
        return tuple(each * (size > 1) for each, size in zip(index, dense.shape, strict=True))

    def dropped(self, tile: Tensor) -> Tensor:
        if (dropout := self._problem.dropout) is None:
            return tile
        stream = self._batch * self.head.numel() + self.head
        return tile * dropout_keeps(dropout, stream, self._row, self._column) * dropout.keep_scale


def _blocks(problem: Problem) -> Iterator[_Block]:
    """Covers every query row. The tables are checked before the first block."""
    query, indices = problem.query, problem.mask.indices
    assert indices is not None
    places, heads = _places(problem), math.prod(query.shape[2:4])
    features = (query.shape[-1] + features_in(problem.value)) * heads // problem.sharing_a_list
    step = budget_for(query.device).operands // (indices.shape[-1] * (features + heads))
    for some in places.split(1 if problem.batch_invariant else max(step, 1), 1):
        yield _Block(problem, some)


def _places(problem: Problem) -> Tensor:
    """[6, B * Mq]: each row's batch element, row, sequence, first column, keys, and the key on its diagonal."""
    mask, device = problem.mask, problem.query.device
    batch, rows = problem.query.shape[:2]
    number = torch.arange(batch * rows, device=device)
    element, row = number // rows, number % rows
    if not (mask.places_rows or mask.offsets is not None):
        diagonal = row + (problem.key_capacity - rows) * mask.bottom_right + mask.offset
        return torch.stack([element, row, element, row * 0, row * 0 + problem.key_capacity, diagonal])
    refuse_capture(problem)
    # The rows after the last sequence are one more, with no keys.
    table = [(*keys, offset - first_row) for (first_row, _), keys, offset in problem.read_tables()] + [(0, 0, 0)]
    sequence = element if mask.q_starts is None else torch.searchsorted(mask.q_starts.long(), row, right=True) - 1
    first_column, keys, offset = torch.tensor(table, device=device)[sequence].T
    return torch.stack([element, row, sequence.clamp(max=problem.sequences - 1), first_column, keys, row + offset])


def _as_rows(per_row: Tensor) -> Tensor:
    """[B, G, H, Mq] in the query's layout, with one feature."""
    return per_row.movedim(3, 1).unsqueeze(-1)
