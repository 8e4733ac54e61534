"""FlashAttention-3, in two builds.

`fa3` has both passes, float16, windows and pages, and no softcap or FP8. It comes as bare operators, so it is wrapped
for autograd here. `fa3-fwd` is a newer build of the forward pass, with softcap and FP8 and without those others.
"""

import functools
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks import hardware
from benchmarks.attempts import Refused
from benchmarks.caches import Caches, Decoder
from benchmarks.candidate import Candidate, require_among
from benchmarks.installed import FA3_LIBRARY, NOT_INSTALLED, folder, installed, open_folder
from benchmarks.workload import SOFTCAP, Inputs, Workload


@functools.cache
def operators() -> Any:
    if not (library := folder() / FA3_LIBRARY).exists():
        raise Refused(f"{NOT_INSTALLED}: there is no {library}")
    open_folder()
    torch.ops.load_library(str(library))
    return torch.ops.flash_attn_3


def _forward_build(dtype: torch.dtype) -> ModuleType:
    if dtype != torch.bfloat16:
        raise Refused("takes only bfloat16")
    return installed("fa3_fwd_interface")


def _require_call(workload: Workload) -> None:
    hardware.require_nvidia(workload.device, hardware.HOPPER, hardware.HOPPER)
    if workload.dtype == torch.float32 or workload.head_dim > 256:
        raise Refused("takes only 16 bits and head dims up to 256")


class _BothPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, deterministic: bool, mask: dict) -> Tensor:
        out, lse, *_ = operators().fwd(query, key, value, num_splits=1, **mask)
        ctx.save_for_backward(query, key, value, out, lse)
        ctx.arguments = mask | {"deterministic": deterministic}
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = [torch.empty_like(operand) for operand in saved[:3]]
        operators().bwd(dout, *saved, *gradients, **ctx.arguments)
        return *gradients, None, None


def _packing(workload: Workload) -> dict[str, Any]:
    starts, longest = workload.starts(), max(workload.packed)
    return {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}


def attention(inputs: Inputs, pass_name: str) -> Candidate:
    workload = inputs.workload
    _require_call(workload)
    require_among(inputs, "window", "packed", "GQA", "determinism")
    if workload.deterministic and workload.head_dim > 192:
        raise Refused("is deterministic only up to head dim 192")
    operators()
    mask = {"softmax_scale": workload.head_dim**-0.5, "is_causal": workload.causal}
    if workload.window:
        mask |= {"is_causal": False, "window_size_left": workload.window - 1, "window_size_right": 0}
    if not workload.packed:
        return Candidate(lambda *operands: _BothPasses.apply(*operands, workload.deterministic, mask))
    mask |= _packing(workload)
    # Not x[0], whose backward pass fills and copies a tensor.
    return Candidate(lambda *xs: _BothPasses.apply(*(x.squeeze(0) for x in xs), workload.deterministic, mask)[None])


def forward_only(inputs: Inputs, pass_name: str) -> Candidate:
    workload = inputs.workload
    _require_call(workload)
    if pass_name == "backward":
        raise Refused("has no backward pass")
    require_among(inputs, "packed", "GQA", "determinism", "softcap")
    interface = _forward_build(workload.dtype)
    arguments = {"causal": workload.causal, "softcap": SOFTCAP if workload.scores else 0.0}
    if not workload.packed:
        return Candidate(partial(interface.flash_attn_func, **arguments))
    arguments |= _packing(workload)
    return Candidate(lambda q, k, v: interface.flash_attn_varlen_func(q[0], k[0], v[0], **arguments)[None])


def decoder(caches: Caches) -> Decoder:
    """On our own pages. It chooses its number of splits."""
    batch = caches.batch
    hardware.require_nvidia(caches.device, hardware.HOPPER, hardware.HOPPER)
    query, (key, value) = caches.batched_query, caches.numbers()
    arguments = {"seqused_k": caches.lengths if batch.ragged else None, "page_table": caches.block_tables}
    if batch.latent:  # it takes the features that K shares with V apart from the others
        arguments["q_v"], query, key = query[..., : batch.latent], query[..., batch.latent :], key[..., batch.latent :]
    arguments |= {"softmax_scale": batch.head_dim**-0.5, "is_causal": True, "num_splits": 0}
    attend = partial(operators().fwd, query, key, value, **arguments)
    return Decoder(lambda: attend()[0])


def unpaged_decoder(caches: Caches) -> Decoder:
    """This build has no pages, so it gets each sequence's keys in one piece, which is the easier task."""
    hardware.require_nvidia(caches.device, hardware.HOPPER, hardware.HOPPER)
    if caches.batch.latent or caches.batch.prefix:
        raise Refused("is not given MLA or a shared prefix")
    attend = _forward_build(caches.query.dtype).flash_attn_with_kvcache
    lengths = caches.lengths if caches.batch.ragged else None
    return Decoder(partial(attend, caches.batched_query, *caches.unpaged_numbers(), cache_seqlens=lengths, causal=True))
