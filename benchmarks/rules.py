"""A workload's mask and scores as functions of indices, in FlexAttention's form. The float64 check reads them too."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.workload import MASK_TENSORS, SOFTCAP, TABLE_LENGTH, Inputs, Workload

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

# Of 8,192 tokens. Other lengths are cut in proportion.
DOCUMENT_ENDS = (3000, 3037, 4937, 5748, 5877)
PREFIX = 1500
IMAGE_WIDTH, RADIUS = 128, 6  # of `natten`: a square neighbourhood in an image
BLOCK, BLOCK_SHARE = 128, 0.1  # of `blocks`: the diagonal ones, and others at random


def prefix_length(workload: Workload) -> int:
    return PREFIX * workload.length // 8192


def document_numbers(workload: Workload) -> Tensor:
    ends = torch.tensor(DOCUMENT_ENDS) * workload.length // 8192
    return torch.bucketize(torch.arange(workload.length), ends, right=True).to(workload.device, torch.int32)


def mask_mod(inputs: Inputs) -> MaskMod | None:
    """Each in its cheapest form, since Flex evaluates it in the kernel."""
    workload, window = inputs.workload, inputs.workload.window
    if workload.pattern in MASK_TENSORS:
        keep = inputs.bias if inputs.bias.dtype == torch.bool else inputs.bias.isfinite()
        keep = keep.expand(-1, -1, workload.rows, -1)
        return lambda b, h, i, j: keep[b, 0, i, j]
    if workload.pattern:
        return rule(workload)
    if workload.packed:
        starts = workload.starts()
        first, end = (bounds.repeat_interleave(starts.diff()) for bounds in (starts[:-1], starts[1:]))
        if workload.causal:
            return lambda b, h, i, j: (j >= first[i]) & (j <= i)
        return lambda b, h, i, j: (j >= first[i]) & (j < end[i])
    if window:
        return lambda b, h, i, j: (j <= i) & (i - j < window)
    return (lambda b, h, i, j: j <= i) if workload.causal else None


def rule(workload: Workload) -> MaskMod:
    if workload.pattern == "documents":
        documents = document_numbers(workload)
        return lambda b, h, i, j: (j <= i) & (documents[i] == documents[j])
    if workload.pattern == "prefix":
        prefix = prefix_length(workload)
        return lambda b, h, i, j: (j <= i) | (j < prefix)
    if workload.pattern == "natten":
        return _near_in_an_image
    count = -(-workload.length // BLOCK)
    chosen = torch.rand(count, count, generator=torch.Generator().manual_seed(0)) < BLOCK_SHARE
    chosen = chosen.fill_diagonal_(True).to(workload.device)
    return lambda b, h, i, j: chosen[i // BLOCK, j // BLOCK]


def _near_in_an_image(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    down, across = i // IMAGE_WIDTH - j // IMAGE_WIDTH, i % IMAGE_WIDTH - j % IMAGE_WIDTH
    return (down.abs() <= RADIUS) & (across.abs() <= RADIUS)


def score_mod(inputs: Inputs) -> ScoreMod | None:
    bias, table = inputs.bias, inputs.table
    return {
        "": None,
        "softcap": lambda score, b, h, i, j: SOFTCAP * torch.tanh(score / SOFTCAP),
        "alibi": lambda score, b, h, i, j: score + table[h] * (j - i),
        "bias": lambda score, b, h, i, j: score + bias[0, h, i, j],
        "table": lambda score, b, h, i, j: score + table[h, (i - j).clamp(0, TABLE_LENGTH - 1)],
        "decay": lambda score, b, h, i, j: score * torch.rsqrt(1 + (i - j).abs() / 512),
    }[inputs.workload.scores.removeprefix("learned ")]
