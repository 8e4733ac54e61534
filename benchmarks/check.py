"""Compares a candidate's result with float64 attention, on every row of a few heads; and one result with another."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks import rules
from benchmarks.candidate import Candidate, Results
from benchmarks.workload import Inputs

ROWS_AT_ONCE = 1024
DROPOUT_SEED = 1
# A relative error that always passes: long float32 sums differ by this much with their order. TF32 lies far above.
NEGLIGIBLE = 2e-5
MAX_DIFFERENCE = 0.05  # from a peer's result, relative: through a model, bf16 alone gives about 0.01

Head = tuple[int, int]  # batch element, head


class WrongResult(Exception):
    pass


def difference(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return torch.inf
    norm = torch.linalg.vector_norm
    return float(norm(ours - theirs, dtype=torch.float32) / norm(theirs, dtype=torch.float32))


def checked_difference(name: str, ours: Tensor, sdpas: Tensor) -> float:
    if not (found := difference(ours, sdpas)) < MAX_DIFFERENCE:
        raise WrongResult(f"{name}: attn and sdpa differ by {found:.1e}")
    return found


class Oracle:
    """What the sampled heads should hold, and how far plain PyTorch in the inputs' dtype is from it."""

    def __init__(self, inputs: Inputs, dropout_of: Candidate | None = None) -> None:
        batch, _, kv_heads, _ = inputs.key.shape
        sharing = inputs.workload.heads // kv_heads
        self.kv_heads = sorted({(random.randrange(batch), random.randrange(kv_heads)), (batch - 1, kv_heads - 1)})
        self.heads = [(element, kv * sharing + each) for element, kv in self.kv_heads for each in range(sharing)]
        kept = _dropout_masks(dropout_of, inputs, self.heads) if dropout_of else {}

        def computed_in(dtype: torch.dtype) -> Results:
            heads = [_plain_attention(inputs, head, sharing, kept.get(head), dtype) for head in self.heads]
            results = {name: torch.stack([head[name] for head in heads]) for name in heads[0]}
            return results | {name: results[name].unflatten(0, (-1, sharing)).sum(1) for name in ("dk", "dv")}

        self.exact = computed_in(torch.float64)
        self.plain = computed_in(inputs.workload.dtype)

    def check(self, results: Results, slack: float) -> dict[str, float]:
        """The relative errors. Raises if one is over `slack` times plain PyTorch's, or the worst row twice as far."""
        errors = {}
        for name, result in results.items():
            if not result.isfinite().all():
                raise WrongResult(f"{name} holds NaN or infinity")
            if name not in self.exact:  # a learned tensor's gradient sums over more than the sample
                continue
            heads = self.kv_heads if name in ("dk", "dv") else self.heads
            sampled = torch.stack([result[element, :, head] for element, head in heads])
            error, worst = _relative_errors(sampled, self.exact[name])
            plain_error, plain_worst = _relative_errors(self.plain[name], self.exact[name])
            if error > slack * (plain_error + NEGLIGIBLE) or worst > 2 * slack * (plain_worst + NEGLIGIBLE):
                raise WrongResult(
                    f"{name} is off by {error:.1e} (worst row {worst:.1e}) in (batch, head) {heads}; "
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


def _plain_attention(inputs: Inputs, where: Head, sharing: int, kept: Tensor | None, dtype: torch.dtype) -> Results:
    workload, (element, head) = inputs.workload, where
    query, dout = (x[element, :, head].to(dtype) for x in (inputs.query, inputs.dout))
    key, value = (x[element, :, head // sharing].to(dtype) for x in (inputs.key, inputs.value))
    out, dq, dk, dv = (torch.zeros_like(x, dtype=torch.float64) for x in (dout, query, key, value))
    mask_mod, score_mod = rules.mask_mod(inputs), rules.score_mod(inputs)
    positions = torch.arange(max(workload.rows, workload.length), device=workload.device)
    for rows in _spans(workload.rows, ROWS_AT_ONCE):
        i, columns = positions[rows, None], slice(workload.length)
        if mask_mod:
            visible = mask_mod(element, head, i, positions[columns])
            seen = visible.any(0).nonzero()
            columns = slice(int(seen[0]), int(seen[-1]) + 1)
        q, k, v = (x.detach().requires_grad_() for x in (query[rows], key[columns], value[columns]))
        scores = q @ k.T * workload.head_dim**-0.5
        if score_mod:
            scores = score_mod(scores, element, head, i, positions[columns]).to(dtype)
        if mask_mod:
            scores = scores.where(visible[:, columns], -torch.inf)
        weights = scores.softmax(-1)
        if kept is not None:
            weights = weights * kept[rows, columns] / (1 - workload.dropout)
        part = weights @ v
        gradients = torch.autograd.grad(part, (q, k, v), dout[rows])
        out[rows], dq[rows] = part.detach(), gradients[0]
        dk[columns] += gradients[1]
        dv[columns] += gradients[2]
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
