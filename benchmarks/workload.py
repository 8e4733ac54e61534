"""An attention call described by its sizes and features, and inputs for it."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from benchmarks import hardware, trained

SOFTCAP = 50.0
TABLE_LENGTH = 256

RULES = ("documents", "prefix", "natten", "blocks")
MASK_TENSORS = ("bool padding", "float padding", "causal padding")
Pattern = Literal["", "documents", "prefix", "natten", "blocks", "bool padding", "float padding", "causal padding"]
Scores = Literal["", "softcap", "alibi", "bias", "learned bias", "table", "decay"]


class Workload(NamedTuple):
    batch: int
    length: int
    heads: int = 16
    head_dim: int = 128
    causal: bool = False
    window: int = 0  # of a causal mask, counting the diagonal
    packed: tuple[int, ...] = ()  # the lengths of sequences that add up to `length`
    pattern: Pattern = ""  # in place of those three: a rule of `rules.py`, or a mask given as a tensor
    scores: Scores = ""  # what is done to each score; the last two are score functions
    dropout: float = 0.0
    deterministic: bool = False
    queries: int = 0  # if not `length`, in an unmasked call
    kv_heads: int = 0  # if not `heads`
    value_dim: int = 0  # if not `head_dim`
    sharpness: float = 1.0  # the standard deviation of a score
    layer: int | None = None  # of the trained model whose Q and K replace the random ones
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    @property
    def rows(self) -> int:
        return self.queries or self.length

    def features(self) -> set[str]:
        """What a peer must have, beyond plain and causal attention."""
        flags = {"window": self.window, "packed": self.packed, "dropout": self.dropout, "GQA": self.kv_heads}
        flags |= {"determinism": self.deterministic, self.pattern: self.pattern, self.scores: self.scores}
        return {name for name, present in flags.items() if present}

    def flops(self, pass_name: str) -> float:
        """Of the pairs that are visible, if there is no `pattern`."""
        widths = self.head_dim + (self.value_dim or self.head_dim)
        forward = 2 * self.batch * self.visible_pairs() * self.heads * widths
        return forward if pass_name == "forward" else 2.5 * forward

    def visible_pairs(self) -> int:
        if not self.causal:
            return sum(length**2 for length in self.packed) or self.rows * self.length
        pairs = 0
        for length in self.packed or [self.length]:
            width = min(self.window or length, length)
            pairs += width * (width + 1) // 2 + (length - width) * width
        return pairs

    def starts(self) -> Tensor:
        """The packed sequences' `cu_seqlens`."""
        return torch.tensor((0, *self.packed)).cumsum(0).to(self.device, torch.int32)


class Inputs(NamedTuple):
    workload: Workload
    query: Tensor  # each [B, M, H, K]
    key: Tensor
    value: Tensor
    dout: Tensor
    bias: Tensor | None  # a bias or a mask that broadcasts to [B, H, M, N]
    table: Tensor | None  # what the scores read for each head: ALiBi's slopes, or a learned table

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def learned(self) -> dict[str, Tensor]:
        """The other tensors that get a gradient, by its name."""
        tensors = {"dbias": self.bias, "dtable": self.table}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None and tensor.requires_grad}

    def elsewhere(self) -> "Inputs":
        """The same numbers at new addresses. The mask stays, as it does between a model's layers."""
        return self._replace(**{name: getattr(self, name).clone() for name in ("query", "key", "value", "dout")})


def make_inputs(workload: Workload) -> Inputs:
    w = workload._replace(dtype=hardware.runnable(workload.dtype, workload.device))
    generator = torch.Generator(w.device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=w.dtype, device=w.device)

    kv_heads, value_dim = w.kv_heads or w.heads, w.value_dim or w.head_dim
    query, key = normal(w.batch, w.rows, w.heads, w.head_dim), normal(w.batch, w.length, kv_heads, w.head_dim)
    value, dout = normal(w.batch, w.length, kv_heads, value_dim), normal(w.batch, w.rows, w.heads, value_dim)
    if w.layer is not None:
        trained.fill(query, key, w.layer)
    query *= w.sharpness

    bias = table = None
    if w.pattern in MASK_TENSORS:
        bias = _padding_mask(w)
    elif w.scores in ("bias", "learned bias"):
        bias = normal(1, w.heads, w.rows, w.length).requires_grad_(w.scores == "learned bias")
    elif w.scores == "table":
        table = normal(w.heads, TABLE_LENGTH).float().requires_grad_()
    elif w.scores == "alibi":
        table = 2 ** (-8 * torch.arange(1, w.heads + 1, device=w.device) / w.heads)
    return Inputs(w, query, key, value, dout, bias, table)


def _padding_mask(w: Workload) -> Tensor:
    """As callers of SDPA pass it. From 60% to all of a sequence's keys are real."""
    keys = torch.arange(w.length, device=w.device)
    real = keys < torch.linspace(0.6 * w.length, w.length, w.batch, device=w.device).view(-1, 1, 1, 1)
    if w.pattern == "float padding":
        return torch.where(real, 0.0, -torch.inf).to(w.dtype)
    return real & (keys[:, None] >= keys) if w.pattern == "causal padding" else real
