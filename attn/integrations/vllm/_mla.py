"""MLA. Decodes attend to the latent rows as they lie in the cache.

Prefills expand those rows into each head's K and V, which takes under a third of the arithmetic: first their own
tokens, and then their cached contexts, laid end to end and cut into chunks that bound the memory.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, MLAAttentionImpl
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

import attn
from attn.backends.decoding import FEW_QUERIES
from attn.bias import SequenceMask
from attn.cache import write_kv
from attn.core.arithmetic import ceil_div
from attn.core.quantized import QuantizedKV
from attn.integrations.vllm import _cache

CHUNK_STEP = 512  # a chunk's rows are a multiple of this, so that no short one selects a kernel of its own


class ContextChunk(NamedTuple):
    pages: Tensor  # of each of its keys
    rows: Tensor  # in those pages
    mask: SequenceMask


class Prefill(NamedTuple):
    mask: SequenceMask  # over the new tokens
    context: list[ContextChunk]


@dataclasses.dataclass
class MLAMetadata:
    """vLLM's layer reads these by name. Decodes come first."""

    num_actual_tokens: int
    num_decodes: int
    num_prefills: int
    num_decode_tokens: int
    decode: SequenceMask | None
    prefill: Prefill | None


class MLABuilder(AttentionMetadataBuilder[MLAMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # the number of chunks would freeze in a graph

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(FEW_QUERIES, supports_spec_as_decode=True)
        # vLLM sets memory aside for so many expanded rows, and K is then copied once more.
        rows = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(vllm_config)
        self._chunk_rows = ceil_div(rows // 2, CHUNK_STEP) * CHUNK_STEP
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        with torch.inference_mode():
            for layer in {(layer.num_heads, layer.kv_cache_dtype): layer for layer in layers}.values():
                self._warm_up_decodes(layer)
                self._warm_up_prefills(layer.impl)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> MLAMetadata:
        batch = common_attn_metadata
        _cache.skip_null_page(batch.slot_mapping, self.kv_cache_spec.block_size)
        decodes, prefills, decode_tokens, _ = split_decodes_and_prefills(batch, self.reorder_batch_threshold)
        decode = None
        if decodes:
            most = int(batch.query_start_loc_cpu[: decodes + 1].diff().max()) if prefills else batch.max_query_len
            decode = _cache.mask_of(batch, self.kv_cache_spec.block_size, decodes, most)
        prefill = self._prefill(batch, decodes, decode_tokens) if prefills else None
        return MLAMetadata(batch.num_actual_tokens, decodes, prefills, decode_tokens, decode, prefill)

    def _prefill(self, batch: Any, first: int, first_token: int) -> Prefill:
        end, most = batch.num_reqs, batch.max_query_len
        starts = batch.query_start_loc[first : end + 1] - first_token
        own = SequenceMask(cu_seqlens_q=starts, causal=True, max_seqlen_q=most, max_seqlen_k=most)
        cached = batch.seq_lens_cpu_upper_bound[first:end] - batch.query_start_loc_cpu[first : end + 1].diff()
        lengths, tables = batch.seq_lens[first:end] - starts.diff(), batch.block_table_tensor[first:end]
        return Prefill(own, list(self._chunks(own, lengths, tables, int(cached.sum()))))

    def _chunks(self, own: SequenceMask, lengths: Tensor, tables: Tensor, most_rows: int) -> Iterator[ContextChunk]:
        """The host has only a bound on the rows. Those past the last context belong to no sequence."""
        edges = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        page_size = self.kv_cache_spec.block_size
        for first in range(0, most_rows, self._chunk_rows):
            count = min(ceil_div(most_rows - first, CHUNK_STEP) * CHUNK_STEP, self._chunk_rows)
            rows = torch.arange(first, first + count, device=self.device)
            sequence = torch.searchsorted(edges[1:-1], rows, right=True)
            position = (rows - edges[sequence]) * (rows < edges[-1])
            mask = _context_mask(own, (edges - first).clamp(0, count).int())
            yield ContextChunk(tables[sequence, position // page_size], position % page_size, mask)

    def _warm_up_decodes(self, layer: Any) -> None:
        impl, config, page_size = layer.impl, self.vllm_config, self.kv_cache_spec.block_size
        scheduler, most_queries = config.scheduler_config, self.reorder_batch_threshold
        most_tokens = min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * most_queries)
        query = self._zeros(max(most_tokens, 2), impl.num_heads, impl.head_size)
        cache = query.new_zeros(2, page_size, impl.head_size, dtype=self.kv_cache_spec.dtype)
        latent, rope = query[:, :1].tensor_split([impl.rank], 2)
        for tokens in (1, 2):
            slots = query.new_full((tokens,), -1, dtype=torch.long)
            impl.do_kv_cache_update(latent[:, 0], rope, cache, slots, impl.kv_cache_dtype, layer._k_scale)

        def step(tokens: int, mask: SequenceMask) -> None:
            impl.forward_mqa(query[:tokens], cache, MLAMetadata(tokens, 0, 0, tokens, mask, None), layer)

        attn.warm_up(step, _cache.largest_mask(config, page_size, most_queries, self.device), most_tokens)

    def _warm_up_prefills(self, impl: "MLAImpl") -> None:
        scheduler = self.vllm_config.scheduler_config
        most_tokens = scheduler.max_num_batched_tokens
        key = self._zeros(max(most_tokens, CHUNK_STEP), impl.num_heads, impl.key_dim)
        value = self._zeros(len(key), impl.num_heads, impl.value_dim)
        starts = key.new_zeros(scheduler.max_num_seqs + 1, dtype=torch.int32)

        def step(tokens: int, own: SequenceMask) -> None:
            assert own.cu_seqlens_q is not None and own.max_seqlen_q is not None
            if own.max_seqlen_q >= min(self.reorder_batch_threshold, most_tokens):
                context = _context_mask(own, torch.zeros_like(own.cu_seqlens_q))
                own = dataclasses.replace(own, max_seqlen_k=own.max_seqlen_q)
                impl.attend(key[:tokens], key[:tokens], value[:tokens], own)
                impl.attend(key[:tokens], key[:CHUNK_STEP], value[:CHUNK_STEP], context)

        attn.warm_up(step, SequenceMask(cu_seqlens_q=starts, causal=True, max_seqlen_q=most_tokens), most_tokens)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.vllm_config.model_config.dtype, device=self.device)


def _context_mask(own: SequenceMask, key_starts: Tensor) -> SequenceMask:
    return SequenceMask(cu_seqlens_q=own.cu_seqlens_q, cu_seqlens_k=key_starts, max_seqlen_q=own.max_seqlen_q)


class MLAImpl(MLAAttentionImpl[MLAMetadata]):
    supports_dcp = supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        **others: Any,
    ) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks", "kv_sharing_target_layer_name"):
            if others.get(name) is not None:
                raise NotImplementedError(f"attn's MLA takes no {name}")
        config = get_current_vllm_config()
        _cache.per_token_formats(kv_cache_dtype, config)  # refuses a format for V, which has no cache of its own
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.rank, self.nope_dim, self.key_dim, self.value_dim = kv_lora_rank, qk_nope_head_dim, qk_head_dim, v_head_dim
        self.kv_cache_dtype, self.kv_b_proj = kv_cache_dtype, kv_b_proj
        self.speculates = config.speculative_config is not None

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor | None,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # says that the scale is 1
    ) -> None:
        if slot_mapping is None or not kv_cache.numel():
            return
        slots = slot_mapping.flatten()[: len(k_pe)]
        if self.speculates:
            _cache.skip_null_page(slots, kv_cache.shape[1])
        latent, rope = (self._pages(part, k_scale) for part in kv_cache.tensor_split([self.rank], 2))
        write_kv(kv_c_normed[: len(slots), None], k_pe[: len(slots)], latent, rope, slots)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: MLAMetadata, layer: Any
    ) -> tuple[Tensor, None]:
        query = torch.cat(q, -1) if isinstance(q, tuple) else q
        key, value = (self._pages(kv_c_and_k_pe_cache[..., :end], layer._k_scale) for end in (None, self.rank))
        return attn.memory_efficient_attention(query[None], key, value, attn_metadata.decode, scale=self.scale)[0], None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLAMetadata,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        assert attn_metadata.prefill is not None
        out = output.view(1, -1, self.num_heads, self.value_dim)
        _, lse = self.attend(q, *self._expanded(kv_c_normed, k_pe), attn_metadata.prefill.mask, out)
        for pages, rows, mask in attn_metadata.prefill.context:
            cached = self._pages(kv_c_and_k_pe_cache[pages, rows][None], k_scale)
            cached = cached.dequantize(q.dtype) if isinstance(cached, QuantizedKV) else cached
            latent, rope = cached[0].tensor_split([self.rank], 2)
            part, part_lse = self.attend(q, *self._expanded(latent[:, 0].contiguous(), rope), mask)
            # In place: vLLM has set no memory aside for the float32 copies that `merge_attentions` makes.
            out.lerp_(part, (part_lse - lse).sigmoid().mT[..., None].to(out.dtype))
            lse = torch.logaddexp(lse, part_lse)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: SequenceMask, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return attn.memory_efficient_attention_partial(
            query[None], key[None], value[None], mask, scale=self.scale, out=out
        )

    def _expanded(self, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        key, value = self.kv_b_proj(latent)[0].unflatten(1, (self.num_heads, -1)).tensor_split([self.nope_dim], 2)
        return torch.cat([key, rope.expand(-1, self.num_heads, -1)], 2), value

    def _pages(self, rows: Tensor, scale: Tensor) -> Tensor | QuantizedKV:
        return _cache.with_scale(rows.unsqueeze(2), self.kv_cache_dtype, scale)
