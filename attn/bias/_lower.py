"""`lower`: any `attn_bias` argument as one `MaskSpec`."""

from typing import Any

import torch
from torch import Tensor

from attn.bias._base import (
    NO_MASK,
    AttentionBias,
    _CombinedBias,
    check_sized,
    is_user_defined,
    tensor_spec,
    term_columns,
    terms_of,
)
from attn.bias._blocks import BlockSparseMask
from attn.bias._checks import MaskError
from attn.bias._terms import overlay
from attn.core.arithmetic import ceil_div
from attn.core.mask import MaskSpec
from attn.core.tables import check_covered


def lower(
    attn_bias: AttentionBias | Tensor | None,
    batch: int,
    q_len: int,
    k_len: int,
    device: torch.device,
    query: Tensor | None = None,
    scored: bool = False,
) -> MaskSpec:
    """Checks all that the host knows about the mask; never waits for the device.

    `k_len` is the rows of K; under a paged mask any multiple of the page size will do. Dense terms and slopes are
    returned as the user gave them. `query` tells a user's own `materialize` the heads and the precision. `scored` says
    that the call has a `score_mod`.
    """
    spec = _lowered(attn_bias, batch, q_len, k_len, device, query, scored)
    if spec.rule_blocks is not None or spec.sparse_blocks is not None:
        _check_covered(attn_bias, spec, q_len, k_len)
        check_sized(attn_bias, spec, batch, () if query is None else query.shape[2:-1])
    return spec


def _lowered(
    attn_bias: AttentionBias | Tensor | None,
    batch: int,
    q_len: int,
    k_len: int,
    device: torch.device,
    query: Tensor | None,
    scored: bool = False,
) -> MaskSpec:
    if attn_bias is None:
        spec = NO_MASK
    elif not isinstance(attn_bias, AttentionBias):
        if not isinstance(attn_bias, Tensor):
            given = f"the class {attn_bias.__name__}" if isinstance(attn_bias, type) else type(attn_bias).__name__
            raise MaskError(f"attn_bias must be None, a tensor or an AttentionBias, got {given}")
        spec = tensor_spec(attn_bias)
    elif is_user_defined(attn_bias):
        spec = _evaluated(attn_bias, batch, q_len, k_len, device, query)
    elif isinstance(attn_bias, _CombinedBias):
        spec = _lowered(attn_bias.mask, batch, q_len, k_len, device, query)
        for term in attn_bias.terms:
            spec = overlay(spec, _lowered(term, batch, q_len, term_columns(spec, k_len), device, query), scored)
        if spec.paged:
            _check_columns(attn_bias.mask, spec)
    else:
        spec = attn_bias._spec(batch, q_len, k_len, device)
    return spec


def _check_covered(attn_bias: Any, spec: MaskSpec, q_len: int, k_len: int) -> None:
    """Against the lengths that the host knows."""
    mask = attn_bias.mask if isinstance(attn_bias, _CombinedBias) else None
    queries = _longest(getattr(mask, "q_seqinfo", None)) if spec.packed else q_len
    keys = _longest(getattr(mask, "k_seqinfo", None)) if spec.ragged_keys or spec.paged else k_len
    check_covered(spec, queries, keys, "a sequence" if spec.places_rows else "the call")
    for term in terms_of(attn_bias):
        if isinstance(term, BlockSparseMask) and not spec.places_rows:
            _check_no_spare_blocks(term._spec(0, 0, 0, None), q_len, k_len)


def _check_no_spare_blocks(spec: Any, q_len: int, k_len: int) -> None:
    """They would mean a wrong block size."""
    rows, columns = spec.sparse_blocks.shape[-2:]
    needed = [ceil_div(q_len, spec.sparse_rows), ceil_div(k_len, spec.sparse_columns)]
    if (rows > 1 and rows > needed[0]) or (columns > 1 and columns > needed[1]):
        raise MaskError(
            f"attn_bias's BlockSparseMask has {[rows, columns]} blocks, but {q_len} queries and {k_len} keys make "
            f"{needed} of {spec.sparse_rows} x {spec.sparse_columns}"
        )


def _longest(seqinfo: Any) -> int:
    if seqinfo is None or torch.compiler.is_compiling() or not seqinfo._is_current():
        return 0
    return max(getattr(seqinfo, "seqlen_py", None) or [end - start for start, end in seqinfo.intervals()], default=0)


def _check_columns(mask: AttentionBias | None, spec: MaskSpec) -> None:
    """Where the host knows the lengths of paged sequences, each key needs its column."""
    keys = getattr(mask, "k_seqinfo", None)
    if keys is None or torch.compiler.is_compiling() or not keys._is_current():
        return
    end = max(keys.seqlen_py, default=0)
    for dense in spec.dense_terms:
        if dense.ndim and 1 < dense.shape[-1] < end:
            raise MaskError(
                f"attn_bias has a sequence of {end} keys, but its tensor bias has {dense.shape[-1]} columns"
            )


def is_paged(attn_bias: object) -> bool:
    """Whether `lower` will return block tables."""
    mask = attn_bias.mask if isinstance(attn_bias, _CombinedBias) else attn_bias
    if not isinstance(mask, AttentionBias) or is_user_defined(mask):
        return False
    return getattr(mask, "block_tables", None) is not None


def _evaluated(
    bias: AttentionBias, batch: int, q_len: int, k_len: int, device: torch.device, query: Tensor | None
) -> MaskSpec:
    leading = () if query is None else (batch, *query.shape[2:-1])
    dtype = torch.float64 if query is not None and query.dtype == torch.float64 else torch.float32
    dense = bias._evaluate((*leading, q_len, k_len), dtype, device)
    if not isinstance(dense, Tensor):
        raise MaskError(f"{type(bias).__name__}.materialize must return a tensor, got {type(dense).__name__}")
    return tensor_spec(dense.to(device))
