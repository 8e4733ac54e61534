"""Evaluates a `Formula` a few rows at a time, in memory linear in the length.

A tile holds all the keys that its rows see. So it has its own softmax, and autograd can differentiate it any number
of times with nothing saved from another pass. Tiles are [sequence, group, head, token, feature].
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.backends.reference.blocks import visited_keys
from attn.backends.reference.bundle import Bundle
from attn.backends.reference.plan import budget_for, bundles
from attn.backends.reference.scores import DropoutTiles, add_biases_, indices_of, modify_and_mask_
from attn.core.formula import Formula, Layout, Operation, operand_layouts
from attn.core.problem import Outputs, Problem, Tangents
from attn.core.quantized import decode
from attn.core.torch_private import has_saved_tensor_hooks
from attn.scores.evaluate import modified

# Of a tile, counting every query head that shares the keys. With fewer, reading the keys would take most of the time.
FEWEST_ROWS, MOST_ROWS = 64, 256

_Function = Callable[..., Sequence[Tensor]]


class Placed(NamedTuple):
    """A tensor with the dimensions that it has in a Problem."""

    layout: Layout
    tensor: Tensor


def evaluate(
    formula: Formula,
    problem: Problem,
    operands: Sequence[Placed | None],
    results: Sequence[Placed],
    chosen: Tensor | None = None,
) -> None:
    """Adds to `results`, which hold zeros. `chosen` lists the query rows that "weights" and "sums" are about."""
    batch, queries, groups, heads, _ = problem.query.shape
    blind = problem.query.new_ones(batch, groups, heads, queries, dtype=torch.bool)
    dtype = torch.promote_types(problem.query.dtype, torch.float32)
    with torch.autocast(problem.query.device.type, enabled=False):
        for tile in _tiles(problem, chosen):
            _evaluate_on(tile, formula, operands, results, dtype)
            tile.add(Placed(Layout.LSE, blind), blind.new_zeros(1, 1, 1, 1, 1))
    evaluate_blind_rows(formula, blind, operands, results, dtype)


def evaluate_blind_rows(
    formula: Formula, blind: Tensor, operands: Sequence[Placed | None], results: Sequence[Placed], dtype: torch.dtype
) -> None:
    """Adds the share of the rows that no tile holds, which `blind` marks in the layout of the LSE."""
    if formula.function == "attention" and operands[operand_layouts().index(Layout.HEADS)] is not None:
        _evaluate_on(_BlindRows(blind), formula, operands, results, dtype)


def _evaluate_on(
    tile: "_Tile | _BlindRows",
    formula: Formula,
    operands: Sequence[Placed | None],
    results: Sequence[Placed],
    dtype: torch.dtype,
) -> None:
    function = functools.reduce(_differentiated, formula.steps, getattr(tile, formula.function))
    with _own_graph() if formula.steps else torch.no_grad():
        blocks = function(*(each and tile.read(Placed(each.layout, each.tensor.detach()), dtype) for each in operands))
    for result, block in zip(results, blocks, strict=True):
        tile.add(result, block.detach())


def tangents(problem: Problem, given: Tangents, results: Outputs) -> None:
    """The tangent pass."""
    assert results.lse is not None
    mask, varied = problem.mask, [index for index, tangent in enumerate(given) if tangent is not None]
    formula = Formula("attention", (Operation(varied),))
    captured = () if problem.score_mod is None else problem.score_mod.tensors
    tensors = *problem[:3], mask.bias, problem.sinks, mask.second_bias, *captured, *(given[index] for index in varied)
    layouts, _ = formula.follow(operand_layouts(len(captured)), ())
    results.out.zero_()
    results.lse.zero_()
    operands = [None if x is None else Placed(layout, x) for layout, x in zip(layouts, tensors, strict=True)]
    evaluate(formula, problem, operands, [Placed(Layout.ROWS, results.out), Placed(Layout.LSE, results.lse)])


def _tiles(problem: Problem, chosen: Tensor | None) -> Iterator["_Tile"]:
    # Biases come as operands, since they may be differentiated by.
    problem = problem._replace(mask=problem.mask._replace(bias=None, second_bias=None))
    for bundle in bundles(problem):
        groups, kv_heads = (span.stop - span.start for span in (bundle.groups, bundle.kv_heads))
        keys = min(len(bundle.keys), problem.mask.most_in_band + MOST_ROWS)
        scores_a_row = bundle.numbers(bundle.sequences).numel() * groups * kv_heads * keys
        height = min(max(budget_for(problem.query.device).scores // scores_a_row, FEWEST_ROWS), MOST_ROWS)
        for rows in bundle._replace(rows_per_tile=max(1, height // problem.sharing)).row_blocks():
            picks = None
            if chosen is not None:
                places = (chosen - bundle.first_row).expand(bundle.numbers(bundle.sequences).numel(), -1)
                sequences, slots = ((places >= rows.start) & (places < rows.stop)).nonzero().unbind(1)
                if not len(slots):
                    continue
                places = places[sequences, slots]
                rows = range(int(places.min()), int(places.max()) + 1)
                picks = _Picks(sequences, places - rows.start, slots)
            if visited := visited_keys(bundle, rows):
                yield _Tile(bundle, rows, range(visited[0].start, visited[-1].stop), picks)


class _Picks(NamedTuple):
    """For each chosen row in a tile: its sequence and row there, and its place among all that are chosen."""

    sequences: Tensor
    rows: Tensor
    slots: Tensor


class _Tile:
    """Its public functions are those that a Formula names."""

    def __init__(self, bundle: Bundle, rows: range, keys: range, picks: Any) -> None:
        self._bundle, self._problem, self._picks = bundle, bundle.problem, picks
        self._rows, self._keys = rows, keys

    def attention(self, query: Tensor, key: Tensor, value: Tensor, *terms: Any) -> Sequence[Tensor]:
        weights, total, lse = self._softmax(query, key, *terms)
        if dropout := self._problem.dropout:
            weights = weights * DropoutTiles(self._bundle, dropout).kept(self._rows, self._keys)
        out = _shared_product(weights, value) / total
        return out * dropout.keep_scale if dropout else out, lse

    def weights(self, query: Tensor, key: Tensor, value: None, *terms: Any) -> Sequence[Tensor]:
        weights, total, _ = self._softmax(query, key, *terms)
        picked = self._picks.sequences, slice(None), slice(None), self._picks.rows
        return (weights[picked] / total[picked],)

    def sums(self, query: Tensor, key: Tensor, value: None, *terms: Any) -> Sequence[Tensor]:
        weights, total, _ = self._softmax(query, key, *terms)
        times = query.new_zeros(query.shape[0], len(self._rows))
        times.index_put_(self._picks[:2], times.new_ones(()), accumulate=True)
        times = times[:, None, None, :, None]
        sums = ((times / total).mT @ weights.masked_fill(times == 0, 0)).squeeze(3)
        return (sums.unflatten(2, (key.shape[2], -1)).mT,)

    def _softmax(
        self,
        query: Tensor,
        key: Tensor,
        bias: Tensor | None,
        sinks: Tensor | None,
        second_bias: Tensor | None,
        *captured: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Weights, the sum that they are to be divided by, and the LSE."""
        problem = self._problem
        scores = _shared_product(query * problem.scale, key.mT)
        if problem.softcap is not None:
            scores = (scores / problem.softcap).tanh() * problem.softcap
        for term in (bias, second_bias):
            scores = scores if term is None else scores + term
        scores = self._modified_and_masked(add_biases_(scores, self._bundle, self._rows, self._keys), captured)
        if problem.mask.indices is not None:
            listings = self._listings(problem.mask.indices).to(scores.dtype)
            scores = (scores + listings.log()).masked_fill(listings == 0, -math.inf)

        top = scores.detach().amax(-1, keepdim=True)
        if sinks is not None:
            top = torch.maximum(top, sinks.detach())
        empty = top == -math.inf
        top = top.masked_fill(empty, 0)
        weights = ((scores - top) * math.log2(math.e)).exp2()  # on a CPU, `exp` is slow where it underflows
        total = weights.sum(-1, keepdim=True)
        if sinks is not None:
            total = total + (sinks - top).exp()
        total = total.masked_fill(empty, 1)
        return weights, total, (top + total.log()).masked_fill(empty, -math.inf)

    def _modified_and_masked(self, scores: Tensor, captured: tuple[Tensor, ...]) -> Tensor:
        place, score_mod = (self._bundle, self._rows, self._keys), self._problem.score_mod
        if score_mod is None or not torch.is_grad_enabled():
            return modify_and_mask_(scores, *place)
        # At a hidden score the function's derivatives may be NaN, so autograd meets only the others.
        with torch.no_grad():
            seen = modify_and_mask_(scores, *place) != -math.inf
        indices = [index.expand(seen.shape)[seen] for index in indices_of(*place)]
        values = modified(score_mod._replace(tensors=captured), scores[seen], indices)
        return torch.full_like(scores, -math.inf).masked_scatter(seen, values)

    def _listings(self, indices: Tensor) -> Tensor:
        """How many times a TopKMask lists each key."""
        bundle, keys = self._bundle, len(self._keys)
        places = indices[bundle.batch, bundle.row_index(self._rows), 0].transpose(1, 2).long() - self._keys.start
        listed = (places >= 0) & (places < keys)
        counts = places.new_zeros(*places.shape[:-1], keys, dtype=torch.int32)
        counts.scatter_add_(-1, places * listed, listed.int())
        heads = math.prod(self._problem.query.shape[2:4])
        lists = bundle.read_heads(bundle.numbers(slice(0, heads)))[..., 0, 0] * indices.shape[3] // heads
        return counts[:, lists]

    def read(self, operand: Placed, dtype: torch.dtype) -> Tensor:
        bundle, (layout, tensor) = self._bundle, self._viewed(operand)
        if layout is Layout.ROWS:
            block = bundle.read_rows(tensor, self._rows)
        elif layout is Layout.SCORES:
            block = bundle.read_tile(tensor, self._rows, self._keys)
        elif layout is Layout.CHOSEN:
            view, index = self._chosen_index(tensor)
            block = view[index].movedim(1, 3)
        elif layout is Layout.KEYS:
            block = bundle.read_keys(tensor, self._keys)
            if coefficients := self._problem.key_coefficients:  # only for weights, which read no other keys
                scale, shift, _ = coefficients
                shift = None if shift is None else bundle.read_keys(shift, self._keys)
                block = decode(block, bundle.read_keys(scale, self._keys), shift, dtype)
        else:
            return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=tensor.is_inference())
        return block.to(dtype, memory_format=torch.contiguous_format, copy=True)

    def add(self, result: Placed, block: Tensor) -> None:
        """No other tile has these rows."""
        bundle, (layout, tensor) = self._bundle, self._viewed(result)
        if layout is Layout.ROWS:
            bundle.write_rows(tensor, self._rows, block)
        elif layout is Layout.SCORES:
            bundle.add_to_tile(tensor, self._rows, self._keys, block)
        elif layout is Layout.CHOSEN:
            view, index = self._chosen_index(tensor)
            view[index] = block.movedim(3, 1).to(tensor.dtype)
        elif layout is Layout.KEYS:
            bundle.add_to_keys(tensor, block, self._keys)
        else:
            tensor.add_(block)

    def _viewed(self, placed: Placed) -> Placed:
        layout, tensor = placed
        if layout is Layout.LSE:
            return Placed(Layout.ROWS, tensor.movedim(3, 1).unsqueeze(-1))
        if layout is Layout.HEADS:
            return Placed(Layout.SCORES, tensor.reshape(1, *self._problem.query.shape[2:4], 1, 1))
        return placed

    def _chosen_index(self, tensor: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """`tensor` as [batch, slot, column, group, head], cut to these heads, and this tile's place in it."""
        bundle, sequences = self._bundle, self._picks.sequences
        count = bundle.numbers(bundle.sequences).numel()
        batch = bundle.numbers(bundle.batch).view(-1, 1).expand(count, 1)
        columns = bundle.numbers(bundle.column_index(self._keys)).expand(count, -1)
        view = tensor[:, bundle.groups, bundle.heads].permute(0, 3, 4, 1, 2)
        return view, (batch[sequences], self._picks.slots[:, None], columns[sequences])


class _BlindRows(NamedTuple):
    """Like a tile, for all the rows that see no key. Their LSE is their sink, and nothing else of theirs varies."""

    blind: Tensor

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Any, sinks: Tensor, *_: Any
    ) -> Sequence[Tensor]:
        seeing = ~self.blind
        return torch.zeros_like(query), torch.where(seeing, 0, sinks.reshape(*seeing.shape[1:3], 1))

    def read(self, operand: Placed, dtype: torch.dtype) -> Tensor:
        if operand.layout in (Layout.LSE, Layout.HEADS):
            return operand.tensor.to(dtype, copy=True)
        return operand.tensor.new_zeros((), dtype=dtype)

    def add(self, result: Placed, block: Tensor) -> None:
        if result.layout in (Layout.LSE, Layout.HEADS):
            result.tensor.add_(block.view_as(result.tensor))


def _shared_product(block: Tensor, per_kv_head: Tensor) -> Tensor:
    """Query heads that share a KV head become more rows of its product."""
    merged = block.reshape(*per_kv_head.shape[:3], -1, block.shape[-1])
    return (merged @ per_kv_head).reshape(*block.shape[:-1], -1)


def _differentiated(function: _Function, step: Operation) -> _Function:
    def derivative(*arguments: Any) -> Sequence[Tensor]:
        appended = len(step.outputs or step.inputs)
        operands, given = list(arguments[:-appended]), arguments[-appended:]
        for index in step.inputs:  # an alias, so that this step does not see how an outer one's operands are related
            operands[index] = operands[index].view_as(operands[index]).requires_grad_()
        inputs, results = [operands[index] for index in step.inputs], function(*operands)
        if step.outputs is not None:
            return _pulled_back([results[index] for index in step.outputs], inputs, given)
        # A pull-back is linear in its gradients, and its transpose pushes forward. Torch's forward mode does not nest.
        probes = [torch.zeros_like(result, requires_grad=True) for result in results]
        return _pulled_back(_pulled_back(results, inputs, probes), probes, given)

    return derivative


def _pulled_back(results: Sequence[Tensor], inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Sequence[Tensor]:
    pairs = [pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [torch.zeros_like(each) for each in inputs]
    results, gradients = zip(*pairs, strict=True)
    return torch.autograd.grad(results, inputs, gradients, create_graph=True, materialize_grads=True)


@contextlib.contextmanager
def _own_graph() -> Iterator[None]:
    """Autograd, even inside an op or in inference mode, and out of sight of a checkpoint around the call."""
    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        if has_saved_tensor_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        yield
