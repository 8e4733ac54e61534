"""Imported only while Dynamo traces, since `allow_in_graph` loads the compiler and Triton with it."""

from typing import Any

import torch
from torch import Tensor

from attn.ops.routes import TransformedAttention


@torch.compiler.allow_in_graph
def transformed_attention(*flat: Any) -> tuple[Tensor, ...]:
    """Opaque to Dynamo, which cannot see that a transform needs gradients and would keep only the forward."""
    return TransformedAttention.apply(*flat)
