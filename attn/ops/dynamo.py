"""Imported only while Dynamo traces, since `allow_in_graph` loads the compiler and Triton with it."""

from typing import Any

import torch
from torch import Tensor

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
