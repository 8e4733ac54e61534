"""Lets an LSE that is handed to a caller carry its `lse_residual`, for a merge or a backward pass run by hand.

Under a huge fill such as finfo.min, one float cannot hold both a row's maximum and the log of its sum.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attn.core.torch_private import is_transform_wrapper, version_of
from attn.ops.opaque import opaque_to_dynamo

_NAME = "_attn_lse_residual"


def huge_from(dtype: torch.dtype) -> float:
    """The size of LSE whose rounding may change a weight by 0.8%: 2^17 in float32."""
    return 2**-6 / torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def with_residual(lse: Tensor, residual: Tensor | None, complete: bool = True) -> Tensor:
    """Both must be new and contiguous. Unless it is `complete`, `residual` has NaN in the rows that it cannot tell."""
    if residual is None:
        return lse
    if is_dynamo_compiling():
        import attn.ops.dynamo  # noqa: F401 (see `attn.ops.opaque`)

        return _attach_residual(lse, residual, complete)
    if lse.is_inference():  # it would not count its writes
        with torch.inference_mode(False):
            lse = lse.clone()
    # On the storage it serves views too, and what autograd saved.
    setattr(lse.untyped_storage() if _has_storage(lse) else lse, _NAME, (residual.detach(), complete, version_of(lse)))
    return lse


def residual_of(lse: Tensor) -> tuple[Tensor | None, bool]:
    """The residual and whether it is complete. A copy has none, nor has an LSE that was written to."""
    if is_dynamo_compiling():
        import attn.ops.dynamo  # noqa: F401 (see `attn.ops.opaque`)

        found, state = _find_residual(lse)
        return found if len(state) else None, len(state) == 2
    carried: Any = getattr(lse, _NAME, None)
    on_storage = carried is None and _has_storage(lse)
    if on_storage:
        carried = getattr(lse.untyped_storage(), _NAME, None)
    if carried is None:
        return None, False
    residual, complete, version = carried
    if lse.is_inference() or version_of(lse) != version or lse.dtype is not residual.dtype:
        return None, False
    return residual.as_strided(lse.shape, lse.stride(), lse.storage_offset()) if on_storage else residual, complete


@opaque_to_dynamo
def _attach_residual(lse: Tensor, residual: Tensor, complete: bool) -> Tensor:
    """Dynamo cannot set a tensor's attribute, but the tracers after it run plain Python."""
    return with_residual(lse.clone(), residual, complete)


@opaque_to_dynamo
def _find_residual(lse: Tensor) -> tuple[Tensor, Tensor]:
    """Only tensors can be returned, so the second one's size is the state: 0 absent, 1 incomplete, 2 complete."""
    residual, complete = residual_of(lse)
    if residual is None:  # a later tracer may find none where Dynamo did
        return torch.where(lse.abs() < huge_from(lse.dtype), 0, torch.nan).to(lse.dtype), lse.new_empty(0)
    return residual.clone(), lse.new_empty(1 + complete)


def _has_storage(lse: Tensor) -> bool:
    return type(lse) is Tensor and not is_transform_wrapper(lse)
