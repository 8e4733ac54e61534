"""DTensors that are sharded over the batch or the heads: each rank attends with what it holds, and none communicates.

Imported on first use, since DTensor takes long to load.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from attn.core.arithmetic import ceil_div
from attn.core.mask import MaskSpec
from attn.core.problem import Outputs
from attn.ops.call import AllGradients, Call
from attn.scores.expression import ScoreMod
from attn.scores.shards import renumbered

# For each of the query's batch and head dimensions, the dimension of another tensor that runs alongside it.
_Dims = dict[int, int]
_TABLES = ("offsets", "k_starts", "k_ends", "k_lengths", "block_tables")


class Share:
    """This rank's part of a call whose query is a DTensor. Every other tensor is sharded like it, or whole."""

    def __init__(self, call: Call) -> None:
        assert isinstance(call.query, DTensor)
        self._call, self._query = call, call.query
        rank = call.query.ndim
        self._head_dims = list(range(2, rank - 1))
        self._like_query = {dim: dim for dim in (0, *self._head_dims)}
        self._like_lse = {dim: max(dim - 1, 0) for dim in self._like_query}
        for placement in self._query.placements:
            if not placement.is_replicate() and not (type(placement) is Shard and placement.dim in self._like_query):
                raise ValueError(
                    f"query may be sharded over its batch or heads, but its placements are {self._query.placements}; "
                    "attn.distributed.context_parallel_attention serves a sharded sequence"
                )

    def call(self) -> Call:
        call = self._call
        like_keys = {dim: dim for dim in self._head_dims} if call.mask.paged else self._like_query
        coefficients: dict[str, Any] = {
            name: self._broadcast(name, tensor, like_keys)
            for name in ("key_scale", "key_shift", "value_scale", "value_shift")
            if (tensor := getattr(call, name)) is not None
        }
        return call._replace(
            query=self._query.to_local(),
            key=self._local("key", call.key, like_keys),
            value=self._local("value", call.value, like_keys),
            sinks=None if call.sinks is None else self._by_head("sinks", call.sinks.flatten(), {}),
            seed=None if call.seed is None else self._local("seed", call.seed, {}) + self._seed_offset(),
            mask=self._mask(call.mask),
            score_mod=None if call.score_mod is None else self._score_mod(call.score_mod),
            **coefficients,
        )

    def local_out(self, name: str, tensor: Tensor) -> Tensor:
        return self._local(name, tensor, self._like_query)

    def local_lse(self, name: str, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self._local(name, tensor, self._like_lse)

    def destination(self, out: Tensor) -> Tensor:
        if not isinstance(out, DTensor) or out.placements != self._query.placements:
            raise ValueError(f"out must be a DTensor placed like query, {self._query.placements}, not {_placed(out)}")
        return self.local_out("out", out)

    def outputs(self, local: Outputs) -> Outputs:
        call = self._call
        per_row = (None if each is None else self._global(each, call.lse_shape, self._like_lse) for each in local[1:])
        return Outputs(self._global(local.out, call.out_shape, self._like_query), *per_row)

    def gradients(self, local: AllGradients) -> AllGradients:
        """For a backward pass run by hand. Autograd needs none of this, since `to_local` has its own rule."""
        call = self._call
        alike = all(getattr(x, "placements", None) == self._query.placements for x in (call.key, call.value))
        if not alike or call.mask.paged or local.dbias is not None or local.dsinks is not None:
            raise NotImplementedError(
                "with DTensors, a backward pass run by hand gives only dq, dk and dv, for unpaged key and value "
                f"placed like query ({self._query.placements}; key is {_placed(call.key)}): use autograd"
            )
        pairs = zip(local[:3], (call.query, call.key, call.value), strict=True)
        dq, dk, dv = (self._global(part, whole.shape, self._like_query) for part, whole in pairs)
        return AllGradients(dq, dk, dv)

    def _mask(self, mask: MaskSpec) -> MaskSpec:
        by_sequence = {} if mask.packed else {0: 0}
        changes: dict[str, Any] = {}
        if mask.q_starts is not None:
            changes["q_starts"] = self._local("attn_bias", mask.q_starts, {})
        for name in _TABLES:
            if (table := getattr(mask, name)) is not None:
                table = table[: self._query.shape[0]] if by_sequence else table
                changes[name] = self._local("attn_bias", table, by_sequence)
        for name in ("bias", "second_bias", "keep"):
            if (dense := getattr(mask, name)) is not None:
                changes[name] = self._broadcast("attn_bias", dense, self._like_lse)
        if mask.indices is not None:
            changes["indices"] = self._lists(mask.indices)
        if mask.slopes is not None:
            changes["slopes"] = self._by_head("ALiBi slopes", mask.slopes, by_sequence if mask.slopes.ndim == 2 else {})
        if mask.rule_blocks is not None and mask.rule_bitmaps is not None:
            blocks = mask.rule_blocks.movedim(1, -1)
            if blocks.shape[-1] == 1:
                blocks = self._local("attn_bias", blocks, by_sequence)
            else:
                blocks = self._by_head("attn_bias", blocks, by_sequence)
            changes["rule_blocks"] = blocks.movedim(-1, 1).contiguous()
            changes["rule_bitmaps"] = self._local("attn_bias", mask.rule_bitmaps, {})
        if mask.sparse_blocks is not None:
            dims = {dim: at for dim, at in self._like_lse.items() if dim or by_sequence}
            changes["sparse_blocks"] = self._broadcast("attn_bias", mask.sparse_blocks, dims)
        return mask._replace(**changes)

    def _score_mod(self, score_mod: ScoreMod) -> ScoreMod:
        """It looks up the whole problem's `b` and `h` by this rank's."""
        name, query = "a tensor that score_mod captures", self._query
        score_mod = score_mod._replace(tensors=tuple([self._local(name, each, {}) for each in score_mod.tensors]))
        if _ways(query, 0) > 1 and not self._call.mask.packed:
            batch = torch.arange(query.shape[0], dtype=torch.int32, device=query.device)
            score_mod = renumbered(score_mod, "b", self._local(name, batch, {0: 0}))
        if any(_ways(query, dim) > 1 for dim in self._head_dims):
            heads = torch.arange(math.prod(query.shape[2:-1]), dtype=torch.int32, device=query.device)
            score_mod = renumbered(score_mod, "h", self._by_head(name, heads, {}))
        return score_mod

    def _lists(self, indices: Tensor) -> Tensor:
        """A TopKMask's, which run over the KV heads of all groups."""
        if indices.ndim == 3 or indices.shape[2] == 1 or not self._head_dims:
            return self._local("attn_bias", indices, {0: 0})
        if len(self._head_dims) == 2:
            indices = indices.unflatten(2, (self._query.shape[2], -1))
        return self._local("attn_bias", indices, self._like_query).flatten(2, -2)

    def _broadcast(self, name: str, tensor: Tensor, dims: _Dims) -> Tensor:
        """`tensor` may lack leading dimensions."""
        missing = self._query.ndim - tensor.ndim
        return self._local(name, tensor, {dim: at - missing for dim, at in dims.items() if at >= missing})

    def _by_head(self, name: str, tensor: Tensor, dims: _Dims) -> Tensor:
        """`tensor`'s last dimension runs over all heads of all groups."""
        last = tensor.ndim - 1
        dims = dims | {dim: last + index for index, dim in enumerate(self._head_dims)}
        if len(self._head_dims) < 2:
            return self._local(name, tensor, dims)
        return self._local(name, tensor.view(*tensor.shape[:-1], *self._query.shape[2:4]), dims).flatten(last)

    def _local(self, name: str, tensor: Tensor, dims: _Dims) -> Tensor:
        """The part of `tensor` that this rank's queries use."""
        local = self._unwrapped(name, tensor, dims)
        for query_dim, dim in dims.items():
            size, full = tensor.shape[dim], self._query.shape[query_dim]
            (first, last), (held_first, held_last) = _span(self._query, query_dim), _span(tensor, dim)
            if size != full and size != 0:
                # Broadcast, or heads that several query heads share.
                ways = _ways(self._query, query_dim)
                if size > 1 and (full % ways or (size % ways and ways % size)):
                    raise ValueError(f"{ways} ranks cannot share out {full} heads of query and {size} of {name} evenly")
                first, last = (first * size // full, ceil_div(last * size, full)) if size > 1 else (0, 1)
            if _ways(tensor, dim) > size != full or (first < last and not held_first <= first < last <= held_last):
                raise ValueError(
                    f"{name} is {_placed(tensor)} with size {size} in dimension {dim}, which leaves some rank "
                    "without the part that its queries need: replicate it"
                )
            if last - first != local.shape[dim]:
                local = local.narrow(dim, first - held_first if first < last else 0, last - first)
        return local

    def _unwrapped(self, name: str, tensor: Tensor, dims: _Dims) -> Tensor:
        if not isinstance(tensor, DTensor):
            if tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name} requires grad and query is a DTensor, so it must be one too, not a Tensor")
            return tensor
        if tensor.device_mesh != self._query.device_mesh:
            raise ValueError(f"{name} is on {tensor.device_mesh}, but query is on {self._query.device_mesh}")
        of_gradient: list[Placement] = []
        for own, of_query in zip(tensor.placements, self._query.placements, strict=True):
            if own.is_replicate():
                of_gradient.append(Replicate() if of_query.is_replicate() else Partial())
            elif type(own) is Shard and isinstance(of_query, Shard) and own.dim == dims.get(of_query.dim):
                of_gradient.append(own)
            else:
                raise ValueError(
                    f"{name} must be replicated, or sharded over the same batch or heads as query, "
                    f"but it is {_placed(tensor)} and query is {_placed(self._query)}"
                )
        return tensor.to_local(grad_placements=of_gradient)

    def _global(self, local: Tensor, shape: Sequence[int], dims: _Dims) -> Tensor:
        placements = [Shard(dims[each.dim]) if isinstance(each, Shard) else each for each in self._query.placements]
        strides = tuple(math.prod(list(shape[dim + 1 :])) for dim in range(len(shape)))
        return DTensor.from_local(local, self._query.device_mesh, placements, shape=torch.Size(shape), stride=strides)

    def _seed_offset(self) -> int:
        """Moves this rank's dropout streams past those of the shards before it, in both words of the seed."""
        before, held, rest = 0, 1, math.prod([self._query.shape[dim] for dim in self._like_query])
        for dim in self._like_query:
            first, last = _span(self._query, dim)
            rest //= max(self._query.shape[dim], 1)
            before, held = before + held * first * rest, held * (last - first)
        return before * ((1 << 32) + 1)


def _span(tensor: Tensor, dim: int) -> tuple[int, int]:
    """The indices that this rank holds. Each mesh dimension splits what the earlier ones left, as `chunk` does."""
    first, last = 0, tensor.shape[dim]
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for mesh_dim, placement in enumerate(tensor.placements):
            if placement.is_shard(dim):
                step = -((first - last) // mesh.size(mesh_dim))
                first = min(first + step * mesh.get_local_rank(mesh_dim), last)
                last = min(first + step, last)
    return first, last


def _ways(tensor: Tensor, dim: int) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    return math.prod([tensor.device_mesh.size(i) for i, each in enumerate(tensor.placements) if each.is_shard(dim)])


def _placed(tensor: Tensor) -> str:
    return f"placed as {tensor.placements}" if isinstance(tensor, DTensor) else "a plain tensor"
