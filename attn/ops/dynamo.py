"""Imported only while Dynamo traces, since `allow_in_graph` loads the compiler and Triton with it."""

import torch

from attn.core.torch_private import recomputes_to_save_memory
from attn.ops.opaque import OPAQUE

torch.compiler.allow_in_graph(OPAQUE)


@torch.compiler.assume_constant_result
def has_memory_budget() -> bool:
    """Whether the graph being traced will trade recomputation for memory, outside any checkpoint."""
    annotations = torch.fx.traceback.get_current_meta().get("custom", ())
    return any("memory_budget" in str(name) for name in annotations) or recomputes_to_save_memory()


@torch.compiler.assume_constant_result
def is_in_onnx_export() -> bool:
    """Where Dynamo traces torch's function, it takes the answer to be False."""
    return torch.onnx.is_in_onnx_export()
