"""Ordinary attention: for each layer one write and one call, whatever mixture of prefills and decodes a step has."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder, AttentionType

import attn
from attn.bias import ALiBi, SequenceMask
from attn.cache import write_kv
from attn.core.quantized import QuantizedKV
from attn.integrations.vllm import _cache

# By engine. vLLM makes a builder for each group of layers, and may do so twice.
_WARMED: dict[str, set[Hashable]] = {}


@dataclasses.dataclass
class StepMetadata:
    num_actual_tokens: int
    mask: SequenceMask


class PagedBuilder(AttentionMetadataBuilder[StepMetadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        """This is the first moment at which the weights are loaded and the page size is known, so it warms up."""
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        warmed = _WARMED.setdefault(vllm_config.instance_id, set())
        for layer in map(vllm_config.compilation_config.static_forward_context.__getitem__, layer_names):
            if (variant := (layer.impl.variant(layer), kv_cache_spec.block_size)) not in warmed:
                self._warm_up(layer)
                warmed.add(variant)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> StepMetadata:
        batch = common_attn_metadata
        _cache.skip_null_page(batch.slot_mapping, self.kv_cache_spec.block_size)
        mask = _cache.mask_of(batch, self.kv_cache_spec.block_size, batch.num_reqs, batch.max_query_len)
        return StepMetadata(batch.num_actual_tokens, mask)

    @torch.inference_mode()
    def _warm_up(self, layer: Any) -> None:
        impl, config, page_size = layer.impl, self.vllm_config, self.kv_cache_spec.block_size
        most_tokens, width = config.scheduler_config.max_num_batched_tokens, impl.head_size
        query, out, key = (
            torch.zeros(most_tokens, heads, width, dtype=layer.dtype, device=self.device)
            for heads in (impl.num_heads, impl.num_heads, impl.num_kv_heads)
        )
        shape = 2, page_size, impl.num_kv_heads, _cache.row_width(width, impl.kv_cache_dtype)
        cache = key.new_zeros(shape, dtype=layer.kv_cache_torch_dtype).transpose(1, 2)
        for tokens in (1, 2):
            impl.do_kv_cache_update(layer, key, key, cache, key.new_full((most_tokens,), -1, dtype=torch.long)[:tokens])

        def step(tokens: int, mask: SequenceMask) -> None:
            impl.forward(layer, query, key, key, cache, StepMetadata(tokens, mask), out)

        largest = _cache.largest_mask(config, page_size, most_tokens, self.device)
        attn.warm_up(step, largest, most_tokens)


class PagedImpl(AttentionImpl[StepMetadata]):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: Sequence[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        config = get_current_vllm_config()
        if config.model_config.is_diffusion:
            raise NotImplementedError("attn cannot serve a diffusion model, where only some requests are causal")
        if getattr(config.model_config, "rswa_window", None) is not None:
            raise NotImplementedError("attn has no reference sliding window")  # which vLLM 0.26 does not ask about
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.softcap, self.window = float(scale), logits_soft_cap or None, sliding_window
        self.sinks = sinks  # not a copy: their weights are loaded later
        # Layers are built with the model's device as torch's default.
        self.alibi = None if alibi_slopes is None else ALiBi(torch.as_tensor(alibi_slopes, dtype=torch.float32))
        self.kv_cache_dtype, self.formats = kv_cache_dtype, _cache.per_token_formats(kv_cache_dtype, config)
        self.encoder, self.speculates = attn_type == AttentionType.ENCODER_ONLY, config.speculative_config is not None

    def variant(self, layer: Any) -> Hashable:
        """Layers that agree in this share their kernels."""
        features = (each is None for each in (self.softcap, self.sinks, self.alibi))
        sizes = self.num_heads, self.num_kv_heads, self.head_size, self.window, layer._k_scale.numel()
        return layer.dtype, self.encoder, self.kv_cache_dtype, *sizes, *features

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.encoder or not kv_cache.numel():
            return
        slots = slot_mapping[: len(key)]
        if self.speculates:
            _cache.skip_null_page(slots, kv_cache.shape[2])
        key_pages, value_pages = self._pages(layer, kv_cache)
        write_kv(key[: len(slots)], value[: len(slots)], key_pages, value_pages, slots)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: StepMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,  # given only to a backend that offers to quantize its output
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # the run that measures memory
            return output.zero_()
        tokens, mask = attn_metadata.num_actual_tokens, attn_metadata.mask
        if self.encoder:
            most = mask.max_seqlen_q
            mask = SequenceMask(cu_seqlens_q=mask.cu_seqlens_q, max_seqlen_q=most, max_seqlen_k=most)
        if self.window is not None:
            reach = self.window - 1
            mask = dataclasses.replace(mask, window_left=reach, window_right=None if mask.causal else reach)
        keys, values = (key[None, :tokens], value[None, :tokens]) if self.encoder else self._pages(layer, kv_cache)
        attn.memory_efficient_attention(
            query[None, :tokens],
            keys,
            values,
            mask if self.alibi is None else mask + self.alibi,
            scale=self.scale,
            softcap=self.softcap,
            sinks=self.sinks,
            out=output[None, :tokens],
        )
        return output

    def _pages(self, layer: Any, kv_cache: Tensor) -> Sequence[Tensor | QuantizedKV]:
        """K and V, from vLLM's [pages, heads, page_size, K and then V]."""
        if self.formats is not None:
            return _cache.with_token_scales(kv_cache, self.head_size, self.formats)
        key, value = kv_cache.transpose(1, 2).tensor_split([self.head_size], 3)
        dtype = self.kv_cache_dtype
        return _cache.with_scale(key, dtype, layer._k_scale), _cache.with_scale(value, dtype, layer._v_scale)
