"""Lines that time MLA's prefill with a list of keys for each query, as in DeepSeek's sparse attention."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import attn
from benchmarks.attempts import Refused
from benchmarks.caches import Decoder
from benchmarks.candidate import op_named
from benchmarks.check import MAX_DIFFERENCE, WrongResult, difference
from benchmarks.peers import flash_mla
from benchmarks.race import Entry, Race, RacedLine, in_turn, microseconds
from benchmarks.records import AUTO, Options

LATENT = 512
TURNS = 2
CHECKED_QUERIES = 8

Operands = tuple[Tensor, Tensor, Tensor]  # Q [1, M, H, K], the cache [1, N, 1, K], and indices [1, M, k]


def ours(backend: str, query: Tensor, cache: Tensor, indices: Tensor) -> Decoder:
    arguments, op = (query, cache, cache[..., :LATENT], attn.bias.TopKMask(indices)), op_named(backend)
    if (kernel := attn.explain(*arguments, op=op).forward) is None:
        raise Refused(f"{backend} does not take this call")
    return Decoder(partial(attn.memory_efficient_attention, *arguments, op=op), kernel)


@dataclass(frozen=True)
class TopKLine(RacedLine):
    name: str
    queries: int
    keys: int
    chosen: int
    heads: int
    head_dim: int
    device: str = "cuda"

    def operands(self) -> Operands:
        normal = partial(torch.randn, dtype=torch.bfloat16, device=self.device)
        indices = torch.rand(1, self.queries, self.keys, device=self.device).topk(self.chosen).indices.int()
        return normal(1, self.queries, self.heads, self.head_dim), normal(1, self.keys, 1, self.head_dim), indices

    def races(self, options: Options) -> Iterator[Race]:
        rotation, options = [self.operands() for _ in range(TURNS)], options.with_defaults([AUTO], ["flashmla"])
        own = {name: partial(_entry, partial(ours, name), rotation) for name in options.backends}
        peers = {"flashmla": partial(_entry, flash_mla.top_k, rotation)} if "flashmla" in options.peers else {}
        yield Race("forward", "us", microseconds, own, peers)


def _entry(build: Callable[..., Decoder], rotation: list[Operands]) -> Entry:
    decoders = [build(*operands) for operands in rotation]
    out, *_ = [decoder.call() for decoder in decoders]
    query, cache, indices = rotation[0]
    keys = cache[0, indices[0, -CHECKED_QUERIES:], 0].float()
    weights = (query[0, -CHECKED_QUERIES:].float() @ keys.mT * query.shape[-1] ** -0.5).softmax(-1)
    if not (error := difference(out[0, -CHECKED_QUERIES:], weights @ keys[..., :LATENT])) < MAX_DIFFERENCE:
        raise WrongResult(f"the last queries are off by {error:.1e}")
    return Entry(in_turn([decoder.call for decoder in decoders]), {"out": out}, decoders[0].kernel, {"out": error})
