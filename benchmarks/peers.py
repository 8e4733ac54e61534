"""Other implementations of attention. Each is imported on first use and refuses what it cannot run."""

import importlib
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.candidate import Builder, Candidate, Refused, bias_from, operands_for
from benchmarks.workload import Inputs


def installed(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Refused(f"not installed ({error})") from error


def _refuse(reasons: dict[str, object]) -> None:
    for reason, applies in reasons.items():
        if applies:
            raise Refused(reason)


def _needs_nvidia(inputs: Inputs) -> None:
    _refuse({"needs an NVIDIA GPU": not inputs.query.is_cuda or torch.version.hip})


def sdpa(inputs: Inputs, pass_name: str) -> Candidate:
    """PyTorch's own choice of kernel."""
    workload = inputs.workload
    _refuse({"has no packed or window mask": workload.packed or workload.window})
    arguments = {"attn_mask": inputs.bias, "dropout_p": workload.dropout, "is_causal": workload.causal}
    choice = torch._fused_sdp_choice(*(x.transpose(1, 2) for x in operands_for(inputs, pass_name)), **arguments)
    kernel = SDPBackend(choice).name.lower()
    return Candidate(partial(scaled_dot_product_attention, **arguments), kernel, heads_first=True)


def cudnn(inputs: Inputs, pass_name: str) -> Candidate:
    """SDPA with every other kernel switched off, so that it cannot fall back."""
    _needs_nvidia(inputs)
    only_cudnn = partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION)
    try:
        with only_cudnn():
            plain = sdpa(inputs, pass_name)
    except RuntimeError as error:
        raise Refused(str(error)) from error

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with only_cudnn():
            return plain.attend(query, key, value)

    return plain._replace(attend=attend)


def fa3(inputs: Inputs, pass_name: str) -> Candidate:
    """FlashAttention-3's forward pass, as built in the `fa3-fwd` package."""
    workload = inputs.workload
    _needs_nvidia(inputs)
    _refuse(
        {
            "has no backward pass": pass_name == "backward",
            "has no window, bias or dropout": workload.window or workload.bias or workload.dropout,
            "takes only bf16 and head dims up to 256": workload.dtype != torch.bfloat16 or workload.head_dim > 256,
        }
    )
    interface = installed("fa3_fwd_interface")
    if not workload.packed:
        return Candidate(partial(interface.flash_attn_func, causal=workload.causal))
    starts = torch.tensor((0, *workload.packed), device=workload.device).cumsum(0, dtype=torch.int32)
    sequences = (starts, starts, max(workload.packed), max(workload.packed))
    return Candidate(lambda q, k, v: interface.flash_attn_varlen_func(q[0], k[0], v[0], *sequences, causal=True)[None])


def xformers(inputs: Inputs, pass_name: str) -> Candidate:
    """xformers' choice between FlashAttention-2 and its CUTLASS kernel."""
    _refuse({"needs a GPU": not inputs.query.is_cuda})
    fmha = installed("xformers.ops.fmha")
    fmha._set_use_fa3(False)  # or this column would become FA3 wherever that happens to be installed
    arguments = {"attn_bias": bias_from(fmha.attn_bias, inputs), "p": inputs.workload.dropout}
    call = fmha.Inputs(*operands_for(inputs, pass_name), **arguments)
    try:
        op = fmha.dispatch._dispatch_fw(call, needs_gradient=pass_name == "backward")
    except NotImplementedError as error:
        raise Refused(str(error)) from error
    return Candidate(partial(fmha.memory_efficient_attention, **arguments), op.NAME)


def flex(inputs: Inputs, pass_name: str) -> Candidate:
    """FlexAttention, compiled for this call's exact sizes."""
    workload, bias = inputs.workload, inputs.bias
    _refuse({"has no dropout": workload.dropout})
    import torch._functorch.config
    import torch._inductor.config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()  # each line is one more compilation, and Dynamo allows only a few
    torch._functorch.config.donated_buffer = False  # the backward pass runs many times on one graph
    torch._inductor.config.compile_threads = 1  # a pool of compilers would compete with the timed launches

    arguments = {}
    if workload.causal:
        first = workload.first_keys().int()

        # The cheapest form of each mask, since Flex evaluates it in the kernel.
        def visible(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
            if workload.packed:
                return (column <= row) & (column >= first[row])
            return (column <= row) & (row - column < workload.window) if workload.window else column <= row

        length = workload.length
        arguments["block_mask"] = create_block_mask(visible, None, None, length, length, workload.device)
    if bias is not None:
        arguments["score_mod"] = lambda score, batch, head, row, column: score + bias[0, head, row, column]
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    return Candidate(partial(compiled, **arguments), heads_first=True)


PEERS: dict[str, Builder] = {"cudnn": cudnn, "fa3": fa3, "flex": flex, "xformers": xformers, "sdpa": sdpa}
COMPILED_AT_RUN_TIME = ("flex", "cudnn")
