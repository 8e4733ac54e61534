"""Attention as the textbook has it, with whole score matrices and autograd. It shares no code with the library."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import torch

from tests.harness.formulas import function_of

SCORES_AT_ONCE = 1 << 22  # or one head's, if that is more


class Answer(NamedTuple):
    """Both map "out", "lse", "dquery", "dkey", "dvalue", "dbias" and so on to tensors."""

    values: dict
    noise: dict  # how far one rounding of each term of an element's sum moves it, as a root of summed squares


def dropout_keeps(seed, p, streams, rows, columns):
    """[*streams.shape, rows, columns], True where a weight survives. A stream is batch * heads + head."""

    def mix(x):
        x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
        x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
        return x ^ (x >> 16)

    high, low = (np.uint32(word) for word in divmod(seed % 2**64, 2**32))
    streams, rows, columns = (np.asarray(numbers, dtype=np.uint32) for numbers in (streams, rows, columns))
    streams = streams[..., None, None]
    row_keys = mix(mix(streams + low) ^ rows[:, None]) | 1
    column_keys = mix(mix(streams + high) + columns) | 1
    return torch.from_numpy((row_keys * column_keys) >> 16 >= _dropped_of_65536(p))


def _dropped_of_65536(p):
    return round(p * 65536) if p == 1 else min(round(p * 65536), 65535)


def solve(case, inputs, dtype, dropout_seed=None, rounding=None):
    """Computes in `dtype`. `rounding` asks for the noise: it maps a row's reach to its weights' precision."""
    wide = torch.promote_types(dtype, torch.float32)
    given = inputs.differentiable
    # Gradients are summed over parts at full precision, as one product would sum them.
    leaves = {name: tensor.detach().to(wide, copy=True).requires_grad_() for name, tensor in given.items()}
    squares = {name: leaf.detach().square().requires_grad_() for name, leaf in leaves.items()} if rounding else {}

    out = torch.zeros_like(inputs.dout, dtype=dtype)
    lse = torch.full(out.transpose(1, 2).shape[:3], -math.inf, dtype=wide, device=out.device)
    noise = {"out": torch.zeros_like(out), "lse": torch.zeros_like(lse)}
    for sequence in case.sequences:
        scores_a_head = (sequence.batch.stop - sequence.batch.start) * len(sequence.rows) * max(1, len(sequence.slots))
        if scores_a_head == 0:
            continue
        for heads in torch.arange(case.heads, device=out.device).split(max(1, SCORES_AT_ONCE // scores_a_head)):
            part = _Part(case, inputs, sequence, heads)
            part.attend(leaves, dtype, dropout_seed)
            part.put(out, lse, part.out, part.lse)
            if case.gradients:
                part.backpropagate()
            if rounding:
                part.put(noise["out"], noise["lse"], *part.add_noise(squares, rounding(part.reach)[..., None]))

    def gradient(leaf):
        return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad

    values = {"out": out, "lse": lse}
    for name, leaf in leaves.items():
        values[f"d{name}"] = gradient(leaf) if dtype == torch.float64 else gradient(leaf).to(given[name].dtype)
    return Answer(values, noise | {f"d{name}": gradient(leaf).sqrt() for name, leaf in squares.items()})


def _clamped(indices, tensor):
    sized = zip(indices, tensor.shape, strict=True)
    return tuple((index + size * (index < 0)).clamp(0, size - 1) for index, size in sized)


class _Table:
    """A captured tensor. A negative index wraps, and each is then clamped. Loads that have a gradient are listed."""

    def __init__(self, name, tensor, scores, loads):
        self.name, self.tensor, self.scores, self.loads = name, tensor, scores, loads

    def __getitem__(self, indices):
        indices = indices if isinstance(indices, tuple) else (indices,)
        index = _clamped([torch.as_tensor(each, device=self.tensor.device) for each in indices], self.tensor)
        loaded = self.tensor[index].expand(self.scores.shape)
        if loaded.requires_grad:
            self.loads.append((self.name, index, loaded))
        return loaded


@contextlib.contextmanager
def _default_dtype(dtype):
    """Which is that of `i / 8`."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _Part:
    """Some heads of one sequence, as [batch, head, query or key, feature]."""

    def __init__(self, case, inputs, sequence, heads):
        self.case, self.inputs, self.sequence, self.heads = case, inputs, sequence, heads
        self.rows = slice(sequence.rows.start, sequence.rows.stop)
        self.scale = case.head_dim**-0.5 if case.scale is None else case.scale

    def of_queries(self, tensor):
        return tensor[self.sequence.batch, self.rows][:, :, self.heads].transpose(1, 2)

    def of_keys(self, tensor):
        kv_heads = self.heads // (self.case.heads // tensor.shape[2])
        tensor = tensor if self.case.paged else tensor[self.sequence.batch]
        return tensor[:, self.sequence.slots][:, :, kv_heads].transpose(1, 2)

    def of_scores(self, tensor):
        columns = slice(self.sequence.columns.start, self.sequence.columns.stop)
        for dimension, index in ((0, self.sequence.batch), (2, self.rows), (3, columns), (1, self.heads)):
            if tensor.shape[dimension] != 1:
                tensor = tensor[(slice(None),) * dimension + (index,)]
        return tensor

    def put(self, whole_out, whole_lse, out, lse):
        whole_out[self.sequence.batch, self.rows, self.heads] = out.detach().transpose(1, 2)
        whole_lse[self.sequence.batch, self.heads, self.rows] = lse.detach()

    def attend(self, leaves, dtype, dropout_seed):
        case, inputs, device = self.case, self.inputs, self.heads.device
        query, key = self.of_queries(leaves["query"]).to(dtype), self.of_keys(leaves["key"]).to(dtype)
        self.value = self.of_keys(leaves["value"]).to(dtype)
        nq, nk = query.shape[2], key.shape[2]

        scores = (query * self.scale) @ key.mT
        if case.softcap is not None:
            scores = case.softcap * torch.tanh(scores / case.softcap)
        self.products = scores.detach()
        if "bias" in leaves:
            scores = (scores + self.of_scores(leaves["bias"])).to(dtype)

        banded = case.left is not None or case.right is not None
        offset = case.offsets[self.sequence.numbers.start] + (0 if case.top_left and banded else nk - nq)
        ahead = torch.arange(nk, device=device) - (torch.arange(nq, device=device)[:, None] + offset)
        if inputs.slopes is not None:
            slopes = inputs.slopes if inputs.slopes.ndim == 1 else inputs.slopes[self.sequence.numbers]
            scores = (scores - slopes[..., self.heads, None, None].to(leaves["query"].dtype) * ahead.abs()).to(dtype)
        seen, self.slope, self.loads = self.seen(ahead), scores.new_ones(1, 1, 1, 1), []
        if case.score_mod is None:
            scores = scores.masked_fill(~seen, -math.inf)
        else:
            scores = self.modified(scores.to(leaves["query"].dtype), seen.expand(scores.shape), leaves).to(dtype)

        # One more column holds the sink. In a row that sees nothing it takes all the weight.
        scores = scores.to(leaves["query"].dtype)
        sink = leaves["sinks"][self.heads, None, None] if "sinks" in leaves else scores.new_tensor(-math.inf)
        empty = (scores == -math.inf).all(-1, keepdim=True) & (sink == -math.inf)
        scores = torch.cat([scores, torch.where(empty, 0, sink)], -1)
        top = scores.detach().amax(-1, keepdim=True)
        self.lse = (top + (scores - top).exp().sum(-1, keepdim=True).log()).masked_fill(empty, -math.inf)[..., 0]
        self.weights = scores.softmax(-1).to(dtype)
        # How large the numbers get on the way to a row's exponents: partial dot products, and the LSE.
        longest_key = key.detach().norm(dim=-1).amax(-1, keepdim=True) if nk else 0
        steepest = self.slope.amax(-1) if nk else 0
        self.reach = self.lse.detach().abs() + abs(self.scale) * query.detach().norm(dim=-1) * longest_key * steepest

        self.dropout = 1
        if case.p > 0:
            batch = np.arange(self.sequence.batch.start, self.sequence.batch.stop)
            streams = batch[:, None] * case.heads + np.array(self.heads.tolist())
            keeps = dropout_keeps(dropout_seed, case.p, streams, self.sequence.rows, self.sequence.columns)
            self.dropout = keeps.to(device, scores.dtype) * (65536 / max(1, 65536 - _dropped_of_65536(case.p)))
        self.out = (self.weights[..., :-1] * self.dropout).to(dtype) @ self.value

    def indices(self):
        """b, h, i and j, which broadcast against the scores."""
        numbers, device = self.sequence.numbers, self.heads.device
        b = torch.arange(numbers.start, numbers.stop, device=device)
        i, j = (torch.arange(len(span), device=device) for span in (self.sequence.rows, self.sequence.slots))
        return b[:, None, None, None], self.heads[:, None, None], i[:, None], j

    def seen(self, ahead):
        case, inputs = self.case, self.inputs
        seen, (b, h, i, j) = torch.ones_like(ahead, dtype=torch.bool), self.indices()
        if case.left is not None:
            seen = seen & (ahead >= -case.left)
        if case.right is not None:
            seen = seen & (ahead <= case.right)
        if inputs.keep is not None:
            seen = seen & self.of_scores(inputs.keep)
        if case.rule is not None:
            seen = seen & function_of(case.rule, "b, h, i, j", inputs.captured)(b, h, i, j)
        if inputs.blocks is not None:  # as in a table, a dimension of one has the same entry for every index
            seen = (
                seen & inputs.blocks[_clamped((b, h, i // case.block_size[0], j // case.block_size[1]), inputs.blocks)]
            )
        return seen

    def modified(self, scores, seen, leaves):
        """The score function meets only the scores that are seen, as one vector. Its slopes are kept for the noise."""
        chosen, loads = scores[seen], []
        indices = [index.expand(seen.shape)[seen] for index in self.indices()]
        tables = {
            name: _Table(name, leaves.get(name, tensor), chosen, loads) for name, tensor in self.inputs.captured.items()
        }
        captured = {name: table if table.tensor.ndim else table[()] for name, table in tables.items()}
        with _default_dtype(scores.dtype):
            values = function_of(self.case.score_mod, "s, b, h, i, j", captured)(chosen, *indices) + 0 * chosen
        sources = [chosen, *(loaded for *_, loaded in loads)]
        slopes = torch.autograd.grad(values.sum(), sources, retain_graph=True, materialize_grads=True)
        slopes = [slope.abs().nan_to_num(0, posinf=0) for slope in slopes]
        self.slope, self.chosen = torch.zeros_like(scores).masked_scatter(seen, slopes[0]), seen
        self.loads = [(name, index, slope) for (name, index, _), slope in zip(loads, slopes[1:], strict=True)]
        return torch.full_like(scores, -math.inf).masked_scatter(seen, values)

    def upstream(self):
        dout, dlse = self.of_queries(self.inputs.dout).to(self.out.dtype), self.inputs.dlse
        if dlse is None:
            return dout, torch.zeros_like(self.lse)
        return dout, dlse[self.sequence.batch, self.heads, self.rows].to(self.lse.dtype)

    def backpropagate(self):
        torch.autograd.backward([self.out, self.lse], self.upstream())

    def add_noise(self, squares, unit):
        """Returns the noise of the output and the LSE. That of the gradients, squared, adds up in `squares`' own.

        Every gradient is linear in the weights or in dS, so the same products on squared operands sum its
        squared terms. dS also inherits the rounding of sum(dout * out), which plain autograd never forms.
        """
        with torch.no_grad():
            dout, dlse = self.upstream()
            weights, sink_weight = self.weights[..., :-1] * unit, self.weights[..., -1:] * unit
            delta = (dout * self.out).norm(dim=-1, keepdim=True) + dlse.abs()[..., None]
            dscores = (weights * ((dout @ self.value.mT * self.dropout).abs() + delta)).square()
        out = (weights * self.dropout).square() @ self.of_keys(squares["value"])
        if self.case.gradients:
            scores = self.scale**2 * self.of_queries(squares["query"]) @ self.of_keys(squares["key"]).mT
            scores = scores + self.of_scores(squares["bias"]) if "bias" in squares else scores
            total = (out * dout.square()).sum() + (scores * dscores * self.slope.square()).sum()
            for name, index, slope in self.loads:
                total = total + (squares[name][index] * slope.square() * dscores[self.chosen]).sum()
            if "sinks" in squares:
                total = total + (squares["sinks"][self.heads, None, None] * (sink_weight * delta).square()).sum()
            total.backward()
        return out.sqrt(), (weights * (self.products * self.slope).abs().clamp(min=1)).norm(dim=-1)
