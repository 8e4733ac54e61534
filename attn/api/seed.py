"""Dropout's seed. It is drawn outside the op, so that checkpoints and CUDA graphs treat it like any random tensor."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attn.core.dropout import SEED_OFFSET

# The range makes a seed what a pass run by hand makes of `randint(1 << 62)`, with no second kernel.
_RANGE = SEED_OFFSET, SEED_OFFSET + (1 << 62)


def draw_seed(device: torch.device) -> Tensor:
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        from attn.ops.dynamo import has_memory_budget

        # The compiler may then draw again for the backward pass, and rewinds the generator only for a checkpoint.
        if has_memory_budget():
            return checkpoint(_drawn_like, torch.empty(1, dtype=torch.int64, device=device), use_reentrant=False)
    return torch.randint(*_RANGE, (1,), dtype=torch.int64, device=device)


def _drawn_like(seed: Tensor) -> Tensor:
    """Not `randint`, which Inductor replaces by a draw that forgets its checkpoint."""
    return torch.ops.aten.random.to(seed, 1 << 62) + SEED_OFFSET
