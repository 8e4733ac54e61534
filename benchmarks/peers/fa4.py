"""FlashAttention-4, which compiles its kernels at run time."""

import os
from functools import partial
from typing import Any

from benchmarks import hardware, rules
from benchmarks.attempts import Refused
from benchmarks.candidate import Candidate, require_among
from benchmarks.installed import installed
from benchmarks.peers import flex
from benchmarks.workload import RULES, SOFTCAP, Inputs


def attention(inputs: Inputs, pass_name: str) -> Candidate:
    workload = inputs.workload
    hardware.require_nvidia(workload.device, hardware.HOPPER)
    require_among(inputs, "window", "packed", "GQA", "determinism", "softcap", "alibi", *RULES)
    if workload.dtype.itemsize != 2 or workload.head_dim > 256:
        raise Refused("takes only 16 bits and head dims up to 256")
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # so that the workers share kernels
    interface = installed("flash_attn.cute")

    arguments: dict[str, Any] = {"causal": workload.causal, "deterministic": workload.deterministic}
    if workload.window:
        arguments["window_size"] = workload.window - 1, 0
    if workload.scores == "softcap":
        arguments["softcap"] = SOFTCAP
    if workload.scores == "alibi":
        mods = installed("benchmarks.peers.fa4_mods")
        arguments |= {"score_mod": mods.alibi, "score_mod_bwd": mods.unchanged_gradient, "aux_tensors": [inputs.table]}
    if workload.pattern:
        arguments |= _rule_arguments(inputs)
    if not workload.packed:
        return Candidate(lambda *operands: interface.flash_attn_func(*operands, **arguments)[0])

    starts, longest = workload.starts(), max(workload.packed)
    sequences = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}
    attend = partial(interface.flash_attn_varlen_func, **sequences, **arguments)
    return Candidate(lambda *operands: attend(*(x.squeeze(0) for x in operands))[0][None])


def _rule_arguments(inputs: Inputs) -> dict[str, Any]:
    """Flex's lists of blocks, and the rule again in FlashAttention's own language for the blocks that it cuts."""
    workload, mods, mask = inputs.workload, installed("benchmarks.peers.fa4_mods"), flex.block_mask(inputs)
    lists = partial(installed("flash_attn.cute.block_sparsity").BlockSparseTensorsTorch, block_size=mask.BLOCK_SIZE)
    by_query = lists(mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
    by_key = lists(mask.q_num_blocks, mask.q_indices, mask.full_q_num_blocks, mask.full_q_indices)
    arguments = {"block_sparse_tensors": by_query, "block_sparse_tensors_bwd": by_key}
    if workload.pattern == "documents":
        arguments |= {"mask_mod": mods.documents, "aux_tensors": [rules.document_numbers(workload)]}
    elif workload.pattern == "prefix":
        arguments["mask_mod"] = mods.prefix(rules.prefix_length(workload))
    elif workload.pattern == "natten":
        arguments["mask_mod"] = mods.natten
    return arguments
