"""Ulysses: ranks trade all heads of some rows for some heads of all rows, attend as one device does, and trade back."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn import ops
from attn.core.problem import Outputs
from attn.distributed._link import Link, Tensors
from attn.distributed._sharding import Sharding, cut
from attn.ops.residual import with_residual


class Trade(NamedTuple):
    """How one tensor, [B, rows, heads, K], is shared out by rows and by heads."""

    sharding: Sharding
    heads: list[range]  # of each rank

    def run(self, link: Link, tensor: Tensor, to_heads: bool) -> Tensor:
        batch, width = tensor.shape[0], tensor.shape[3]
        if to_heads:
            shard, whole = tensor, tensor.new_empty(batch, self.sharding.length, len(self.heads[link.rank]), width)
        else:
            shard, whole = tensor.new_empty(batch, self.sharding.size(link.rank), self.heads[-1].stop, width), tensor
        own_chunks = self.sharding.chunks(link.rank)
        by_heads = [[cut(cut(shard, heads, 2), chunk.rows) for chunk in own_chunks] for heads in self.heads]
        by_rows = [[cut(whole, chunk.positions) for chunk in self.sharding.chunks(rank)] for rank in range(link.ranks)]
        link.all_to_all(*((by_heads, by_rows) if to_heads else (by_rows, by_heads)))
        return whole if to_heads else shard


def attend(link: Link, call: ops.Call, queries: Sharding, keys: Sharding, spare_sms: int) -> tuple[Tensor, ...]:
    """`call` holds this rank's shards, as [B, M, H, K], and the mask of the whole sequence. Gives (out[, lse])."""
    heads, kv_heads = call.query.shape[2], call.key.shape[2]
    if heads < link.ranks:
        raise ValueError(f"strategy='ulysses' needs a head for each of {link.ranks} ranks, not {heads}: use 'ring'")
    edges = [rank * heads // link.ranks for rank in range(link.ranks + 1)]
    # Where ranks split the heads that share a KV head, it is repeated until each copy serves one rank alone.
    sharing = math.gcd(heads // kv_heads, *edges)
    key, value = (_repeated(tensor, heads // kv_heads // sharing) for tensor in (call.key, call.value))
    of_queries = Trade(queries, [range(start, end) for start, end in pairwise(edges)])
    of_keys = Trade(keys, [range(start // sharing, end // sharing) for start, end in pairwise(edges)])

    query, key, value = _Exchange.apply(link, (of_queries, of_keys, of_keys), True, call.query, key, value)
    own, mask = of_queries.heads[link.rank], call.mask
    mask = mask.map_dense(lambda dense: _own_heads(dense, own, 1))._replace(slopes=_own_heads(mask.slopes, own, -1))
    needs_lse = call.needs_lse
    call = call._replace(query=query, key=key, value=value, sinks=_own_heads(call.sinks, own, 0), mask=mask)
    with ops.sparing_sms(spare_sms):
        outputs = ops.forward(call._replace(needs_lse=needs_lse or call.needs_gradient))
    per_row = [each.mT.unsqueeze(-1) for each in outputs[1:] if needs_lse and each is not None]
    out, *per_row = _Exchange.apply(link, (of_queries,) * (1 + len(per_row)), False, outputs.out, *per_row)
    _, lse, residual = Outputs(out, *(each.squeeze(-1).mT.contiguous() for each in per_row))
    return (out,) if lse is None else (out, with_residual(lse, residual))


def _repeated(tensor: Tensor, copies: int) -> Tensor:
    return tensor.unsqueeze(3).expand(-1, -1, -1, copies, -1).flatten(2, 3)


def _own_heads(tensor: Any, heads: range, dim: int) -> Any:
    return tensor if tensor is None or tensor.shape[dim] == 1 else cut(tensor, heads, dim)


class _Exchange(torch.autograd.Function):
    """One node for all the tensors, so that every rank trades all their gradients, and in the same order."""

    @staticmethod
    def forward(ctx: Any, link: Link, trades: tuple[Trade, ...], to_heads: bool, *tensors: Tensor) -> Tensors:
        ctx.way_back = link, trades, not to_heads
        return tuple(trade.run(link, tensor, to_heads) for trade, tensor in zip(trades, tensors, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_Exchange.apply(*ctx.way_back, *gradients)
