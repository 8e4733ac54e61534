"""PyTorch's `scaled_dot_product_attention`: as it chooses, or with one kernel alone, so that it cannot fall back."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import hardware
from benchmarks.attempts import Refused
from benchmarks.caches import Caches, Decoder
from benchmarks.candidate import Candidate, operands_for, require_among
from benchmarks.workload import MASK_TENSORS, Inputs

KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa": None,
}


@contextlib.contextmanager
def _settings(name: str, deterministic: bool = False) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if KERNELS[name] is not None:
            stack.enter_context(sdpa_kernel(KERNELS[name]))
        if deterministic:
            # That mode would also fill each new tensor with NaN, which no other candidate pays for.
            fills = torch.utils.deterministic.fill_uninitialized_memory
            stack.callback(setattr, torch.utils.deterministic, "fill_uninitialized_memory", fills)
            stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.utils.deterministic.fill_uninitialized_memory = False
            torch.use_deterministic_algorithms(True)
        yield


def _require_card(name: str, device: str) -> None:
    if name == "cudnn":
        hardware.require_nvidia(device, hardware.AMPERE)
    elif name == "sdpa":
        hardware.require_own_instructions(device)
    else:
        hardware.require_gpu(device, hardware.AMPERE if name == "fa2" else 0)


def _chosen_kernel(*operands: Tensor, **arguments: object) -> str:
    try:
        return SDPBackend(torch._fused_sdp_choice(*operands, **arguments)).name.lower()
    except RuntimeError as error:
        raise Refused(str(error)) from error


def attention(name: str, inputs: Inputs, pass_name: str) -> Candidate:
    workload = inputs.workload
    _require_card(name, workload.device)
    require_among(inputs, "dropout", "GQA", "determinism", "bias", "learned bias", *MASK_TENSORS)
    bias = inputs.bias if inputs.bias is None or pass_name == "backward" else inputs.bias.detach()
    arguments = {"attn_mask": bias, "dropout_p": workload.dropout, "is_causal": workload.causal}
    arguments["enable_gqa"] = bool(workload.kv_heads)
    settings = partial(_settings, name, workload.deterministic)
    with settings():
        kernel = _chosen_kernel(*(x.transpose(1, 2) for x in operands_for(inputs, pass_name)), **arguments)
    return Candidate(partial(scaled_dot_product_attention, **arguments), kernel, heads_first=True, settings=settings)


def decoder(name: str, caches: Caches) -> Decoder:
    batch = caches.batch
    _require_card(name, caches.device)
    if batch.ragged or batch.queries:
        raise Refused("takes no lengths or pages")
    query, key, value = (x.transpose(1, 2) for x in (caches.batched_query, *caches.numbers()))
    if name == "efficient":  # it has no GQA, but the heads that share K and V can be the rows of one
        query = query.reshape(len(batch.lengths), batch.kv_heads, -1, batch.head_dim)
    arguments = {"enable_gqa": query.shape[1] != key.shape[1]}

    def call() -> Tensor:
        with _settings(name):
            return scaled_dot_product_attention(query, key, value, **arguments)

    with _settings(name):
        return Decoder(call, _chosen_kernel(query, key, value, **arguments))
