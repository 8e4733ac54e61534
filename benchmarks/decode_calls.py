"""A decoding step's tensors, and the call that each implementation makes on them."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attn
from attn import QuantizedKV, dispatch
from attn.backends import cuda
from attn.backends.triton import decode
from benchmarks.candidate import Refused
from benchmarks.patched import Patched
from benchmarks.peers import installed
from benchmarks.records import AUTO


class Batch(NamedTuple):
    lengths: tuple[int, ...]
    queries: tuple[int, ...] | None = None  # None: one each
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    latent: int = 0  # if not 0, V is this many of K's features
    sinks: bool = False
    page_size: int = 0  # pages are shuffled
    formats: tuple[str, str] | None = None
    groups: int = 0  # of coefficients for each token; 0 for one scale a layer
    head_major: bool = False  # coefficients lie head by head, as a PagedKVCache keeps groups of them
    invariant: bool = False
    software_fp8: bool = False

    @property
    def query_counts(self) -> tuple[int, ...]:
        return self.queries or (1,) * len(self.lengths)

    @property
    def ragged(self) -> bool:
        """Unless it is, no implementation is given lengths: some take none, and the others are faster without."""
        return bool(self.page_size) or len(set(self.lengths)) > 1

    @property
    def bytes_read(self) -> int:
        """Of K and V, without coefficients."""
        bits = [16, 16] if self.formats is None else [4 if name == "int4" else 8 for name in self.formats]
        return sum(self.lengths) * self.kv_heads * self.head_dim * (bits[0] if self.latent else sum(bits)) // 8


class Caches(NamedTuple):
    batch: Batch
    query: Tensor  # [1, tokens, H, K]
    key: Tensor | QuantizedKV  # [sequences, padding, H, K], or [pages, page size, H, K]
    value: Tensor | QuantizedKV
    lengths: Tensor
    block_tables: Tensor | None
    sinks: Tensor | None

    def sequence(self, number: int) -> list[Tensor]:
        """Its keys and values in float32."""

        def rows(cache: Tensor) -> Tensor:
            own = cache[number] if self.block_tables is None else cache[self.block_tables[number]].flatten(0, 1)
            return own[: self.batch.lengths[number]]

        return [rows(x).float() if isinstance(x, Tensor) else x.map_rows(rows).dequantize() for x in self[2:4]]


class Decoder(NamedTuple):
    call: Callable[[], Tensor]
    kernel: str = ""


def make_caches(batch: Batch, device: str = "cuda") -> Caches:
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    count, shape, tables = len(batch.lengths), (len(batch.lengths), max(batch.lengths)), None
    if batch.page_size:
        pages = -(-max(batch.lengths) // batch.page_size)
        shape = count * pages, batch.page_size
        tables = torch.randperm(count * pages, dtype=torch.int32, device=device).view(count, pages)
    key = normal(*shape, batch.kv_heads, batch.head_dim)
    value = key[..., : batch.latent] if batch.latent else normal(key.shape)
    if batch.formats:
        quantize = partial(QuantizedKV.quantize, per="token" if batch.groups else "layer", groups=batch.groups or 1)
        key, value = map(quantize, (key, value), batch.formats)
    if batch.head_major:
        key, value = map(_with_head_major_coefficients, (key, value))
    query = normal(1, sum(batch.query_counts), batch.heads, batch.head_dim)
    lengths = torch.tensor(batch.lengths, dtype=torch.int32, device=device)
    return Caches(batch, query, key, value, lengths, tables, normal(batch.heads).float() if batch.sinks else None)


def _with_head_major_coefficients(kv: QuantizedKV) -> QuantizedKV:
    scale, shift = (each.movedim(2, 0).contiguous().movedim(0, 2) for each in (kv.scale, kv.shift))
    return QuantizedKV(kv.codes, kv.format, scale, shift)


def triton_only(*patches: Any) -> Patched:
    """Has `split_k` run its Triton kernels on Hopper too."""
    others = [each for each in dispatch.PRIORITY if each not in (cuda.DECODE, cuda.WIDE_DECODE)]
    return Patched(mock.patch.multiple(dispatch, PRIORITY=others, DECODERS=(decode.DECODE,)), *patches)


def software_fp8() -> Patched:
    """Has `split_k` run as it must on sm_80 and sm_86: in Triton, and with FP8 decoded in software."""
    return triton_only(mock.patch("attn.backends.triton.decode.plan.converts_fp8", lambda target: False))


def ours(backend: str, caches: Caches) -> Decoder:
    batch, query, where = caches.batch, caches.query.transpose(0, 1), {}
    if batch.page_size:
        starts = caches.lengths.new_tensor(list(itertools.accumulate(batch.query_counts, initial=0)))
        query, where = caches.query, {"block_tables": caches.block_tables, "page_size": batch.page_size}
        where |= {"cu_seqlens_q": starts, "max_seqlen_q": max(batch.query_counts)}
    mask = attn.bias.SequenceMask(key_lengths=caches.lengths if batch.ragged else None, causal=True, **where)
    arguments = query, caches.key, caches.value, mask
    options = {"sinks": caches.sinks, "batch_invariant": batch.invariant, "op": None if backend == AUTO else backend}
    kernel = attn.explain(*arguments, **options).forward
    if kernel is None:
        raise Refused(f"{backend} does not take this call")
    call = partial(attn.memory_efficient_attention, *arguments, **options)
    return Decoder(software_fp8()(call) if batch.software_fp8 else call, kernel)


def cudnn(caches: Caches) -> Decoder:
    if caches.batch.ragged:
        raise Refused("SDPA takes no lengths")
    operands = [x.transpose(1, 2) for x in (caches.query.transpose(0, 1), caches.key, caches.value)]

    def call() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(*operands, enable_gqa=True)

    return Decoder(call)


def fa3(caches: Caches) -> Decoder:
    attend = installed("fa3_fwd_interface").flash_attn_with_kvcache
    lengths = caches.lengths if caches.batch.ragged else None
    return Decoder(partial(attend, caches.query.transpose(0, 1), caches.key, caches.value, cache_seqlens=lengths))


def xformers(caches: Caches) -> Decoder:
    """Its Triton split-K kernel, which merges query heads only in the layout with expanded K and V."""
    fmha, batch = installed("xformers.ops.fmha"), caches.batch
    query, mask = caches.query.unflatten(2, (batch.kv_heads, -1)), None
    key, value = (x.unsqueeze(3).expand(-1, -1, -1, query.shape[3], -1) for x in (caches.key, caches.value))
    if batch.ragged:
        padded = fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask
        mask = padded.from_seqlens(list(batch.query_counts), key.shape[1], list(batch.lengths))
        key, value = key.flatten(0, 1)[None], value.flatten(0, 1)[None]
    else:
        query = query.transpose(0, 1)
    return Decoder(
        partial(fmha.memory_efficient_attention_forward, query, key, value, mask, op=fmha.triton_splitk.FwOp)
    )


PEERS: dict[str, Callable[[Caches], Decoder]] = {"cudnn": cudnn, "fa3": fa3, "xformers": xformers}
