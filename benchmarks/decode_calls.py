"""Our calls on a serving step's caches."""

from functools import partial
from typing import Any
from unittest import mock

from torch import Tensor

import attn
from attn import dispatch
from attn.backends import cuda
from attn.backends.triton import decode
from benchmarks.attempts import Refused
from benchmarks.caches import Caches, Decoder
from benchmarks.candidate import op_named
from benchmarks.patched import Patched


def triton_only(*patches: Any) -> Patched:
    """Has `split_k` run its Triton kernels on Hopper too."""
    others = [each for each in dispatch.PRIORITY if each not in (cuda.DECODE, cuda.WIDE_DECODE)]
    return Patched(mock.patch.multiple(dispatch, PRIORITY=others, DECODERS=(decode.DECODE,)), *patches)


def software_fp8() -> Patched:
    """Has `split_k` run as it must on sm_80 and sm_86: in Triton, and with FP8 decoded in software."""
    return triton_only(mock.patch("attn.backends.triton.decode.plan.converts_fp8", lambda target: False))


def ours(backend: str, caches: Caches) -> Decoder:
    batch = caches.batch
    if batch.page_size:
        query, mask = caches.query, _paged_mask(caches)
    else:
        query = caches.batched_query
        mask = attn.bias.SequenceMask(key_lengths=caches.lengths if batch.ragged else None, causal=True)
    arguments = query, caches.key, caches.value, mask
    options = {"sinks": caches.sinks, "batch_invariant": batch.invariant, "op": op_named(backend)}
    kernel = attn.explain(*arguments, **options).forward
    if kernel is None:
        raise Refused(f"{backend} does not take this call")
    return Decoder(partial(attn.memory_efficient_attention, *arguments, **options), kernel)


def prefix_apart(caches: Caches) -> Decoder:
    """What a server can do by hand: all the queries on the shared keys, each on its own, and a merge."""
    query, prefix, partial_attention = caches.query, caches.batch.prefix, attn.memory_efficient_attention_partial
    shared = [x.flatten(0, 1)[None, :prefix] for x in (caches.key, caches.value)]
    rest = _paged_mask(caches, skipped=prefix)

    def call() -> Tensor:
        parts = partial_attention(query, *shared), partial_attention(query, caches.key, caches.value, rest)
        return attn.merge_attentions(*zip(*parts, strict=True), output_dtype=query.dtype)[0]

    return Decoder(call)


def _paged_mask(caches: Caches, skipped: int = 0) -> attn.bias.SequenceMask:
    batch = caches.batch
    return attn.bias.SequenceMask(
        cu_seqlens_q=caches.query_starts(),
        key_lengths=caches.lengths - skipped,
        block_tables=caches.block_tables[:, skipped // batch.page_size :].contiguous(),
        page_size=batch.page_size,
        causal=True,
        max_seqlen_q=max(batch.query_counts),
        max_seqlen_k=max(batch.lengths) - skipped,
    )
