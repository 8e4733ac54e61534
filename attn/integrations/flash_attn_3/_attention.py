"""What FlashAttention-3 adds to a call: FP8, `qv`, chunks and unused queries, each restated as plain attention."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.bias import SequenceMask
from attn.core.torch_private import hides_values
from attn.integrations.flash_attn import _attention as plain
from attn.integrations.flash_attn._cache import readable
from attn.integrations.flash_attn._checks import check_floats, check_rank, check_table, refuse_where_known
from attn.integrations.flash_attn._masks import locate_rows, outside_own_rows

FP8 = torch.float8_e4m3fn


class Extras(NamedTuple):
    qv: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    chunk: int
    seqused_q: Tensor | None = None

    def check(self, q: Tensor, v: Tensor, sequences: int) -> None:
        """`q` is as the caller gave it."""
        if not isinstance(self.chunk, int) or self.chunk < 0:
            raise ValueError(f"attention_chunk must be an int of at least 0, not {self.chunk!r}")
        if self.seqused_q is not None:
            check_table("seqused_q", self.seqused_q, q.device, sequences)
        if self.qv is not None:
            if q.dtype is FP8:
                raise NotImplementedError("qv cannot be used with FP8 inputs")
            check_floats("qv", self.qv, q.device, (*q.shape[:-1], v.shape[-1]))
        if q.dtype is FP8:
            for name, descale in zip("qkv", (self.q_descale, self.k_descale, self.v_descale), strict=True):
                if descale is not None:
                    check_floats(f"{name}_descale", descale, q.device, (sequences, v.shape[-2]))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    extras: Extras,
    scale: float | None,
    softcap: float,
    deterministic: bool,
    sinks: Tensor | None,
    return_lse: bool,
) -> Any:
    """Q, K and V have a batch dimension. With chunks or unused queries, `mask` is a `SequenceMask`."""
    qv, q_descale, k_descale, v_descale, chunk, used = extras
    if qv is None and not chunk and used is None and q.dtype is not FP8:
        return plain.attend(q, k, v, mask, 0, scale, softcap, None, deterministic, sinks, return_lse)

    check_rank("k", k, 4)
    check_rank("v", v, 4)
    cu_seqlens = getattr(mask, "cu_seqlens_q", None)
    sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    given = q if cu_seqlens is None else q[0]
    extras.check(given, v, sequences)
    rows, quantized = q.shape[:2], q.dtype is FP8
    if quantized or used is not None:
        sequence, index = locate_rows(given, cu_seqlens)
    if quantized:
        q = _descaled(q, sequence, q_descale, k_descale)
    if qv is not None:
        q, k = _with_qv(q, k, v, qv if cu_seqlens is None else qv.unsqueeze(0))
    if used is not None:
        queries = q.shape[1] if cu_seqlens is None else cu_seqlens.diff()
        faulty = ((used < 0) | (used > queries)) & (queries != 0)
        refuse_where_known(faulty, "seqused_q is negative or more than its rows of q")
        unused = (index >= used[sequence])[..., None, None]
        q = q.masked_fill(unused, 0)  # a NaN there would reach dK
        first, end, _ = _key_range(mask, k, sequences)
        mask = dataclasses.replace(mask, offset=end - first - used)
    if chunk:
        q, k, v, mask = _in_chunks(q, k, v, mask, chunk, sequences)

    out, lse = plain.attend(q, readable(k), readable(v), mask, 0, scale, softcap, None, deterministic, sinks, True)
    out, lse = out.view(*rows, *out.shape[2:]), lse.mT.reshape(*rows, lse.shape[1])
    if quantized:
        out = _descaled(out, sequence, v_descale)
    if used is not None:
        out, lse = out.masked_fill(unused, 0), lse.masked_fill(unused[..., 0], -math.inf)
        spoiled = (faulty[sequence] & (index >= 0))[..., None]
        out, lse = out.masked_fill(spoiled[..., None], math.nan), lse.masked_fill(spoiled, math.nan)
    return (out, lse.mT.contiguous()) if return_lse else out


def _descaled(x: Tensor, sequence: Tensor, *descales: Tensor | None) -> Tensor:
    """Each descale is [sequences, KV heads], and each row of `x` has its `sequence`."""
    x = x.float()
    for descale in descales:
        if descale is not None:
            x = (x.unflatten(2, (descale.shape[1], -1)) * descale[sequence][..., None, None]).flatten(2, 3)
    return x.bfloat16()


def _with_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> tuple[Tensor, Tensor]:
    """q . k + qv . v is one product over both sets of features."""
    joined = torch.cat((qv.to(q.dtype), q), -1)
    if _lie_side_by_side(v, k):  # as in MLA's cache, which is then not copied
        return joined, v.as_strided((*v.shape[:-1], joined.shape[-1]), v.stride())
    return joined, torch.cat((v, k), -1)


def _lie_side_by_side(v: Tensor, k: Tensor) -> bool:
    """A traced program may be given tensors that lie otherwise."""
    if hides_values() or v.requires_grad or k.requires_grad or v.stride(-1) != 1:
        return False
    alike = v.untyped_storage() is k.untyped_storage() and v.stride() == k.stride() and v.shape[:-1] == k.shape[:-1]
    return alike and v.storage_offset() + v.shape[-1] == k.storage_offset()


def _key_range(mask: SequenceMask, k: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor | int]:
    """Each sequence's first key, the end of its keys, and the furthest that this may be."""
    capacity = k.shape[1] * (1 if mask.block_tables is None else mask.block_tables.shape[1])
    limit: Tensor | int = capacity
    if mask.cu_seqlens_k is not None:
        first, end = mask.cu_seqlens_k[:-1], mask.cu_seqlens_k[1:]
        limit = end.clamp(max=capacity)
    else:
        zeros = torch.zeros(sequences, dtype=torch.int32, device=k.device)
        first = zeros if mask.key_starts is None else mask.key_starts
        end = zeros + capacity if mask.key_ends is None else mask.key_ends
    return first, end if mask.key_lengths is None else first + mask.key_lengths, limit


def _in_chunks(
    q: Tensor, k: Tensor, v: Tensor, mask: SequenceMask, chunk: int, sequences: int
) -> tuple[Tensor, Tensor, Tensor, SequenceMask]:
    """Makes each chunk of keys, with the queries whose diagonal falls in it, a packed sequence of its own."""
    first, end, limit = _key_range(mask, k, sequences)
    outside = outside_own_rows(first, end, 0, limit, mask.cu_seqlens_q)[:, None]
    keys, q_starts, pages, longest = end - first, mask.cu_seqlens_q, mask.block_tables, q.shape[1]
    if q_starts is None:
        batch = torch.arange(sequences + 1, dtype=torch.int32, device=q.device)
        q, q_starts = q.flatten(0, 1)[None], batch * longest
        if pages is None:
            first, k, v = first + batch[:-1] * k.shape[1], k.flatten(0, 1)[None], v.flatten(0, 1)[None]
    queries = q_starts.diff().clamp(min=0)  # so that a table that descends still does
    diagonal = (keys - queries if mask.offset is None else torch.as_tensor(mask.offset)).long()[:, None]

    pieces = math.ceil(longest / chunk) + 1
    edges = (diagonal // chunk + torch.arange(pieces + 1, device=q.device)) * chunk
    q_edges = (edges[:, :-1] - diagonal).clamp(min=0).minimum(queries[:, None])
    k_edges = edges.clamp(min=0).minimum(keys[:, None])
    chunked = dataclasses.replace(
        mask,
        cu_seqlens_q=torch.cat(((q_starts[:-1, None] + q_edges).flatten().int(), q_starts[-1:])),
        cu_seqlens_k=None,
        key_starts=(first[:, None] + k_edges[:, :-1]).flatten().int(),
        key_lengths=k_edges.diff().masked_fill(outside, -1).flatten().int(),
        key_ends=None,
        block_tables=None if pages is None else pages[:sequences].repeat_interleave(pieces, 0),
        offset=(q_edges + diagonal - k_edges[:, :-1]).flatten().int(),
        max_seqlen_q=min(longest, chunk),
        max_seqlen_k=min(chunk, 1 << 28),
    )
    return q, k, v, chunked
