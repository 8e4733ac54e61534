"""Compares a candidate's result with float64 attention, on every row of a few heads."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.candidate import Candidate
from benchmarks.workload import Inputs

ROWS_AT_ONCE = 2048
DROPOUT_SEED = 1
# A relative error that always passes: long float32 sums differ by this much with their order. TF32 lies far above.
NEGLIGIBLE = 2e-5
MAX_DIFFERENCE = 0.05  # from sdpa's result, relative: through a model, bf16 alone gives about 0.01

Head = tuple[int, int]  # batch element, head
Results = dict[str, Tensor]


class WrongResult(Exception):
    pass


def checked_difference(name: str, ours: Tensor, sdpas: Tensor) -> float:
    difference = float((ours.float() - sdpas.float()).norm() / sdpas.float().norm())
    if not difference < MAX_DIFFERENCE:
        raise WrongResult(f"{name}: attn and sdpa differ by {difference:.1e}")
    return difference


class Oracle:
    """What the sampled heads should hold, and how far plain PyTorch in the inputs' dtype is from it."""

    def __init__(self, inputs: Inputs, dropout_of: Candidate | None = None) -> None:
        batch, heads = inputs.workload.batch, inputs.workload.heads
        self.heads = sorted({(random.randrange(batch), random.randrange(heads)), (batch - 1, heads - 1)})
        kept = _dropout_masks(dropout_of, inputs, self.heads) if dropout_of else {}

        def computed_in(dtype: torch.dtype) -> Results:
            results = [_plain_attention(inputs, head, kept.get(head), dtype) for head in self.heads]
            return {name: torch.cat([result[name] for result in results]) for name in results[0]}

        self.exact = computed_in(torch.float64)
        self.plain = computed_in(inputs.workload.dtype)

    def check(self, results: Results, slack: float) -> dict[str, float]:
        """The relative errors. Raises if one is over `slack` times plain PyTorch's, or the worst row twice as far."""
        errors = {}
        for name, result in results.items():
            if not result.isfinite().all():
                raise WrongResult(f"{name} holds NaN or infinity")
            sampled = torch.cat([result[batch, :, head] for batch, head in self.heads])
            error, worst = _relative_errors(sampled, self.exact[name])
            plain_error, plain_worst = _relative_errors(self.plain[name], self.exact[name])
            if error > slack * (plain_error + NEGLIGIBLE) or worst > 2 * slack * (plain_worst + NEGLIGIBLE):
                raise WrongResult(
                    f"{name} is off by {error:.1e} (worst row {worst:.1e}) in (batch, head) {self.heads}; "
                    f"plain PyTorch is off by {plain_error:.1e} ({plain_worst:.1e})"
                )
            errors |= {name: error, f"{name} of plain PyTorch": plain_error}
        return errors


def _relative_errors(result: Tensor, exact: Tensor) -> list[float]:
    """Of the whole and of the worst row, each against the norm of a typical row."""
    squared = (result.double() - exact).square().sum(-1) / exact.square().sum(-1).mean()
    return torch.stack([squared.mean(), squared.max()]).sqrt().tolist()


def _spans(length: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def _plain_attention(inputs: Inputs, where: Head, kept: Tensor | None, dtype: torch.dtype) -> Results:
    workload, (batch, head) = inputs.workload, where
    query, key, value, dout = (
        x[batch, :, head].to(dtype) for x in (inputs.query, inputs.key, inputs.value, inputs.dout)
    )
    out, dq, dk, dv = (torch.zeros_like(x, dtype=torch.float64) for x in (dout, query, key, value))
    positions, first = torch.arange(workload.length, device=workload.device), workload.first_keys()
    for rows in _spans(workload.rows, ROWS_AT_ONCE):
        q, k, v = (x.detach().requires_grad_() for x in (query[rows], key, value))
        scores = q @ k.T * workload.head_dim**-0.5
        if inputs.bias is not None:
            scores = scores + inputs.bias[0, head, rows]
        if workload.causal:
            hidden = (positions > positions[rows, None]) | (positions < first[rows, None])
            scores = scores.masked_fill(hidden, -torch.inf)
        weights = scores.softmax(-1)
        if kept is not None:
            weights = weights * kept[rows] / (1 - workload.dropout)
        part = weights @ v
        part.backward(dout[rows])
        out[rows], dq[rows] = part.detach(), q.grad
        dk += k.grad
        dv += v.grad
    return {"out": out, "dq": dq, "dk": dk, "dv": dv}


def _dropout_masks(candidate: Candidate, inputs: Inputs, heads: list[Head]) -> dict[Head, Tensor]:
    """Reads the masks drawn after `manual_seed(DROPOUT_SEED)`: with one-hot values, the output is the weights."""
    workload = inputs.workload
    kept = {head: inputs.query.new_empty(workload.rows, workload.length, dtype=torch.bool) for head in heads}
    for columns in _spans(workload.length, workload.head_dim):
        width = columns.stop - columns.start
        one_hot = torch.zeros_like(inputs.value)
        one_hot[:, columns].diagonal(dim1=1, dim2=3).fill_(1)
        torch.manual_seed(DROPOUT_SEED)
        weights = candidate.attend(inputs.query, inputs.key, one_hot)
        for (batch, head), mask in kept.items():
            mask[:, columns] = weights[batch, :, head, :width] != 0
    pairs = workload.visible_pairs() * len(heads)
    dropped = 1 - sum(int(mask.sum()) for mask in kept.values()) / pairs
    if abs(dropped - workload.dropout) > 3 / pairs**0.5:  # six standard deviations or more
        raise WrongResult(f"dropout of {workload.dropout} dropped {dropped:.4f} of the weights")
    return kept
