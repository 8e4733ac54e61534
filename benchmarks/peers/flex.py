"""FlexAttention, compiled for each call's exact sizes."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from benchmarks import hardware, rules
from benchmarks.candidate import Candidate, require_among
from benchmarks.workload import RULES, Inputs


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    import torch._dynamo.config
    import torch._functorch.config

    torch._dynamo.config.recompile_limit = 256  # each line is one more compilation
    torch._functorch.config.donated_buffer = False  # the backward pass runs many times on one graph
    return torch.compile(function, fullgraph=True, dynamic=False)


def block_mask(inputs: Inputs) -> BlockMask | None:
    workload, rule = inputs.workload, rules.mask_mod(inputs)
    return rule and create_block_mask(rule, None, None, workload.rows, workload.length, workload.device)


def attention(inputs: Inputs, pass_name: str) -> Candidate:
    hardware.require_gpu(inputs.workload.device, hardware.AMPERE)
    hardware.require_own_instructions(inputs.workload.device)
    scores = "softcap", "alibi", "bias", "learned bias", "table", "decay"
    require_among(inputs, "window", "packed", "GQA", *scores, *RULES)
    arguments = {"score_mod": rules.score_mod(inputs), "block_mask": block_mask(inputs)}
    attend = partial(compiled(flex_attention), **arguments, enable_gqa=bool(inputs.workload.kv_heads))
    return Candidate(attend, heads_first=True)


def mask_builder(rule: rules.MaskMod, length: int, device: str, eager: bool) -> Callable[[], BlockMask]:
    """PyTorch advises compiling it for a mask that is made often."""
    hardware.require_gpu(device)
    return partial(
        create_block_mask if eager else compiled(create_block_mask), rule, None, None, length, length, device
    )
