"""A `scale` that is a tensor. Kernels take a number, so one that cannot be read on the host multiplies the query."""

from typing import Any, cast

import torch
from torch import Tensor

from attn.core import checks
from attn.core.torch_private import is_watched


def with_number_for_scale(query: Tensor, scale: Any) -> tuple[Tensor, Any]:
    """A query and a scale that give the same scores."""
    if torch.compiler.is_dynamo_compiling() and not isinstance(scale, Tensor) and hasattr(scale, "ndim"):
        scale = torch.as_tensor(scale)  # to Dynamo, a NumPy scalar is an array
    if isinstance(scale, torch.SymFloat):  # an op would freeze it
        scale = torch.full((), cast(float, scale), dtype=torch.promote_types(query.dtype, torch.float32))
    if not isinstance(scale, Tensor):
        return query, scale
    checks.check_scalar("scale", scale)
    checks.check_dense("query", query)
    if not scale.is_cpu:
        checks.check_device("scale", scale, query.device)
    if _is_constant(scale) or not query.is_floating_point():
        return query, scale
    product = query.to(torch.promote_types(query.dtype, torch.float32)) * scale
    return product.to(query.dtype), 1.0


def _is_constant(scale: Tensor) -> bool:
    if is_watched() or scale.is_meta or (scale.requires_grad and torch.is_grad_enabled()):
        return False
    return scale.is_cpu or not (scale.is_cuda and torch.cuda.is_current_stream_capturing())
