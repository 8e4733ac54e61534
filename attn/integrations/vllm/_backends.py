"""What the backends declare. vLLM refuses at start-up whatever they leave out."""

import dataclasses
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from attn.backends.triton import decode, tiled
from attn.backends.triton.common.availability import OLDEST_NVIDIA
from attn.integrations.vllm import _attention, _cache, _mla


def backend_for_model() -> type[AttentionBackend]:
    config = get_current_vllm_config_or_none()
    return MLABackend if config is not None and config.model_config and config.model_config.use_mla else PagedBackend


class _Common(AttentionBackend):
    supported_dtypes = tiled.DTYPES

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]  # any size is right, but the CUDA kernels take only these

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.to_int() >= OLDEST_NVIDIA

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any
    ) -> str | None:
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) is not dtype:
            return f"a {kv_cache_dtype} cache needs a model of that dtype, not {dtype}"
        return None


class PagedBackend(_Common):
    supported_kv_cache_dtypes = (*_cache.PLAIN, *_cache.FP8, *_cache.PER_TOKEN)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type:
        return _attention.PagedImpl

    @staticmethod
    def get_builder_cls() -> type:
        return _attention.PagedBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= tiled.MAX_HEAD_DIM

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    # vLLM 0.26 asks these two for the cache's layout.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, _cache.row_width(head_size, cache_dtype_str)

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return (0, 1, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)

    # Later releases ask these two.

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if not spec.kv_quant_mode.is_per_token_head:
            return spec
        return dataclasses.replace(spec, state_content_bytes=spec.head_size + spec.head_size_v + _cache.SCALE_BYTES)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Those in which a page is one run of memory."""
        from vllm.v1.kv_cache_interface import KVCacheLayout

        return KVCacheLayout.LBNHC, KVCacheLayout.LBHNC, KVCacheLayout.BLNHC, KVCacheLayout.BLHNC


class MLABackend(_Common):
    supported_kv_cache_dtypes = (*_cache.PLAIN, *_cache.FP8)

    @staticmethod
    def get_impl_cls() -> type:
        return _mla.MLAImpl

    @staticmethod
    def get_builder_cls() -> type:
        return _mla.MLABuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= decode.MAX_HEAD_DIM

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # the host's lengths part the decodes from the prefills

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, block_size, head_size
