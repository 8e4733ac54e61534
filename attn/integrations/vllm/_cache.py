"""vLLM's caches and page tables as attn takes them. Views are made at each call, since vLLM may replace a cache."""

from typing import Any

import torch
from torch import Tensor

from attn.bias import SequenceMask
from attn.core.arithmetic import ceil_div
from attn.core.quantized import ENCODINGS, Format, QuantizedKV

# By vLLM's `kv_cache_dtype`.
PLAIN = ("auto", "float16", "bfloat16")
FP8 = ("fp8", "fp8_e4m3")
PER_TOKEN: dict[str, Format] = {"int8_per_token_head": "int8", "fp8_per_token_head": "fp8_e4m3"}

SCALE_BYTES = 8  # for each token and head of a PER_TOKEN cache: a float32 for K and one for V
VALUE_FORMAT = "attn_value_format"  # in `additional_config`
TABLE_TOKENS = 128  # vLLM pads a row of its page table to a multiple of this


def row_width(head_size: int, kv_cache_dtype: str) -> int:
    return 2 * head_size + (SCALE_BYTES if kv_cache_dtype in PER_TOKEN else 0)


def per_token_formats(kv_cache_dtype: str, config: Any) -> tuple[Format, Format] | None:
    """Of K and V, if the cache has a scale for each token and head."""
    chosen = config.additional_config.get(VALUE_FORMAT) if isinstance(config.additional_config, dict) else None
    if chosen is not None and (chosen not in PER_TOKEN.values() or config.cache_config.cache_dtype not in PER_TOKEN):
        raise ValueError(
            f"{VALUE_FORMAT} takes one of {list(PER_TOKEN.values())} beside a kv_cache_dtype in {list(PER_TOKEN)}, "
            f"but they are {chosen!r} and {config.cache_config.cache_dtype!r}"
        )
    return (own, chosen or own) if (own := PER_TOKEN.get(kv_cache_dtype)) else None


def with_scale(rows: Tensor, kv_cache_dtype: str, scale: Tensor) -> Tensor | QuantizedKV:
    """`scale` is the layer's, or has one for each head."""
    if kv_cache_dtype not in FP8:
        return rows
    return QuantizedKV(rows.view(torch.float8_e4m3fn), "fp8_e4m3", scale.view(-1, 1))


def with_token_scales(cache: Tensor, head_size: int, formats: tuple[Format, Format]) -> list[QuantizedKV]:
    """K and V. A page holds all its codes and then all its scales: scales between the rows would misalign them."""
    pages, heads, page_size, width = cache.shape
    flat = cache.as_strided((pages, heads * page_size * width), (cache.stride(0), 1))
    codes, scales = flat.tensor_split([heads * page_size * (width - SCALE_BYTES)], 1)
    rows = codes.unflatten(1, (page_size, heads, -1)).tensor_split([head_size], 3)
    by_token = scales.view(torch.float32).unflatten(1, (2, heads, page_size, 1)).transpose(2, 3).unbind(1)
    parts = zip(rows, formats, by_token, strict=True)
    return [QuantizedKV(part.view(ENCODINGS[format].dtype), format, scale) for part, format, scale in parts]


def skip_null_page(slots: Tensor, page_size: int) -> None:
    """Makes padding of the tokens that vLLM throws away on page 0, in place: a write refuses two in one slot.

    Once a step is enough, except for a drafter, which computes further slots of its own.
    """
    torch.threshold_(slots, page_size - 1, -1)


def mask_of(batch: Any, page_size: int, sequences: int, most_queries: int) -> SequenceMask:
    """For the first `sequences`. It only views the runner's buffers, which a CUDA graph can therefore change."""
    return SequenceMask(
        cu_seqlens_q=batch.query_start_loc[: sequences + 1],
        key_lengths=batch.seq_lens[:sequences],
        block_tables=batch.block_table_tensor[:sequences],
        page_size=page_size,
        causal=batch.causal,
        max_seqlen_q=most_queries,
        max_seqlen_k=batch.max_seq_len,
    )


def largest_mask(config: Any, page_size: int, most_queries: int, device: torch.device) -> SequenceMask:
    """To warm up with."""
    sequences, most_keys = config.scheduler_config.max_num_seqs, config.model_config.max_model_len
    step = max(TABLE_TOKENS // page_size, 1)
    width = ceil_div(most_keys, page_size * step) * step
    return SequenceMask(
        cu_seqlens_q=torch.zeros(sequences + 1, dtype=torch.int32, device=device),
        key_lengths=torch.zeros(sequences, dtype=torch.int32, device=device),
        block_tables=torch.zeros(sequences, width, dtype=torch.int32, device=device),
        page_size=page_size,
        causal=True,
        max_seqlen_q=min(most_queries, most_keys),
        max_seqlen_k=most_keys,
    )
