"""Imported only while Dynamo traces, since `allow_in_graph` loads the compiler and Triton with it."""

from typing import Any

import torch
from torch import Tensor

from attn.ops.residual import huge_from, residual_of, with_residual
from attn.ops.routes import TransformedAttention


@torch.compiler.allow_in_graph
def transformed_attention(*flat: Any) -> tuple[Tensor, ...]:
    """Opaque to Dynamo, which cannot see that a transform needs gradients and would keep only the forward."""
    return TransformedAttention.apply(*flat)


@torch.compiler.assume_constant_result
def has_memory_budget() -> bool:
    """Whether the graph being traced will trade recomputation for memory, outside any checkpoint."""
    config, annotations = torch._functorch.config, torch.fx.traceback.get_current_meta().get("custom", ())
    in_region = any("memory_budget" in str(name) for name in annotations)
    return in_region or config.activation_memory_budget < 1 or config.aggressive_recomputation


@torch.compiler.allow_in_graph
def attach_residual(lse: Tensor, residual: Tensor, complete: bool) -> Tensor:
    """Dynamo cannot set a tensor's attribute, but the tracers after it run plain Python."""
    return with_residual(lse.clone(), residual, complete)


@torch.compiler.allow_in_graph
def find_residual(lse: Tensor) -> tuple[Tensor, Tensor]:
    """Only tensors can be returned, so the second one's size is the state: 0 absent, 1 incomplete, 2 complete."""
    residual, complete = residual_of(lse)
    if residual is None:  # a later tracer may find none where Dynamo did
        return torch.where(lse.abs() < huge_from(lse.dtype), 0, torch.nan).to(lse.dtype), lse.new_empty(0)
    return residual.clone(), lse.new_empty(1 + complete)
