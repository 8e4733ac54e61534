"""xformers: its choice between FlashAttention-2 and its CUTLASS kernel, and its Triton split-K kernel."""

import functools
from functools import partial
from types import ModuleType

from benchmarks import hardware
from benchmarks.attempts import Refused
from benchmarks.caches import Caches, Decoder
from benchmarks.candidate import Candidate, bias_from, operands_for, require_among
from benchmarks.installed import installed
from benchmarks.workload import Inputs


@functools.cache
def package() -> ModuleType:
    # It would take FlashAttention-4's `flash_attn` for FlashAttention-2's, and fail. Without, it uses torch's.
    fmha = installed("xformers.ops.fmha", without=("flash_attn",))
    fmha._set_use_fa3(False)  # or this column would become FA3 wherever that happens to be installed
    return fmha


def attention(inputs: Inputs, pass_name: str) -> Candidate:
    workload = inputs.workload
    hardware.require_gpu(workload.device)
    hardware.require_own_instructions(workload.device)
    require_among(inputs, "window", "packed", "dropout", "bias")
    fmha = package()
    bias = bias_from(fmha.attn_bias, inputs) if inputs.bias is None else inputs.bias.expand(workload.batch, -1, -1, -1)
    arguments = {"attn_bias": bias, "p": workload.dropout}
    call = fmha.Inputs(*operands_for(inputs, pass_name), **arguments)
    try:
        op = fmha.dispatch._dispatch_fw(call, needs_gradient=pass_name == "backward")
    except NotImplementedError as error:
        raise Refused(str(error)) from error
    return Candidate(partial(fmha.memory_efficient_attention, **arguments), op.NAME)


def decoder(caches: Caches) -> Decoder:
    """It merges query heads only in the layout with expanded K and V."""
    batch = caches.batch
    hardware.require_gpu(caches.device, hardware.AMPERE)
    hardware.require_own_instructions(caches.device)
    if batch.page_size or batch.queries or batch.latent:
        raise Refused("is given only one query a sequence, on a plain cache")
    fmha, query, mask = package(), caches.query.unflatten(2, (batch.kv_heads, -1)), None
    key, value = (x.unsqueeze(3).expand(-1, -1, -1, query.shape[3], -1) for x in caches.numbers())
    if batch.ragged:
        padded = fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask
        mask = padded.from_seqlens(list(batch.query_counts), key.shape[1], list(batch.lengths))
        key, value = key.flatten(0, 1)[None], value.flatten(0, 1)[None]
    else:
        query = query.transpose(0, 1)
    attend = fmha.memory_efficient_attention_forward
    return Decoder(partial(attend, query, key, value, mask, op=fmha.triton_splitk.FwOp))
