"""The peers' interfaces, with their own names for each argument, on plain attention. The real ones need a GPU."""

import itertools
import sys
from functools import partial
from types import SimpleNamespace

import torch
from torch.nn.attention import SDPBackend

import attn
from attn.integrations.xformers.ops import fmha
from benchmarks import hardware, rules
from benchmarks.peers import fa3, flex, sdpa, xformers


def attend(q, k, v, causal=False, left=None, scale=None, softcap=0.0, score=None, visible=None, lengths=None):
    """On [B, M, H, K], with the last query on the last key."""
    k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihk,bjhk->bhij", q.float(), k) * (scale or q.shape[-1] ** -0.5)
    ends = k.shape[1] if lengths is None else lengths.view(-1, 1, 1, 1)
    i, j = torch.arange(q.shape[1])[:, None] + ends - q.shape[1], torch.arange(k.shape[1])
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = score(scores, torch.arange(q.shape[2]).view(-1, 1, 1), i, j) if score else scores
    seen = (j < ends) & (j <= i if causal else True) & (True if left is None else i - j <= left)
    weights = scores.where(seen & (visible(i, j) if visible else True), -torch.inf).softmax(-1)
    return torch.einsum("bhij,bjhk->bihk", weights, v).to(q.dtype if q.itemsize > 1 else torch.bfloat16)


def packed(call, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **arguments):
    assert q.ndim == 3 and cu_seqlens_q.dtype == torch.int32 and max_seqlen_q == cu_seqlens_q.diff().max()
    spans = itertools.starmap(slice, itertools.pairwise(cu_seqlens_q.tolist()))
    return torch.cat([call(q[None, span], k[None, span], v[None, span], **arguments)[0] for span in spans])


def unpaged(cache, table):
    return cache if table is None else cache[table].flatten(1, 2)


def fa3_dense(q, k, v, softmax_scale, is_causal, window_size_left=None, window_size_right=None, seqused_k=None):
    return attend(q, k, v, is_causal or window_size_right == 0, window_size_left, softmax_scale, lengths=seqused_k)


def fa3_fwd(q, k, v, *, num_splits, q_v=None, page_table=None, **arguments):
    k, v = unpaged(k, page_table), unpaged(v, page_table)
    if q_v is not None:
        q, k = torch.cat([q, q_v], -1), torch.cat([k, v], -1)
    call = partial(packed, fa3_dense) if "cu_seqlens_q" in arguments else fa3_dense
    return call(q, k, v, **arguments), torch.zeros(()), None, None


def fa3_bwd(dout, q, k, v, out, softmax_lse, dq, dk, dv, *, deterministic, **arguments):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        gradients = torch.autograd.grad(fa3_fwd(*leaves, num_splits=1, **arguments)[0], leaves, dout)
    for target, gradient in zip((dq, dk, dv), gradients, strict=True):
        target.copy_(gradient)


def fa3_func(q, k, v, *, causal, softcap):
    return attend(q, k, v, causal, softcap=softcap)


def fa4_dense(
    q, k, v, *, causal, deterministic, window_size=(None, None), softcap=0.0, score_mod=None, score_mod_bwd=None,
    mask_mod=None, aux_tensors=None, block_sparse_tensors=None, block_sparse_tensors_bwd=None,
):  # fmt: skip
    def score(scores, h, i, j):
        return score_mod(scores, 0, h[None], i, j, None, aux_tensors)

    def visible(i, j):
        lists, blocks = block_sparse_tensors, (i // rules.BLOCK, j // rules.BLOCK)
        cut, full = (listed(*(x[0, 0] for x in pair))[blocks] for pair in (lists[:2], lists[2:]))
        return full | (cut & (mask_mod(0, 0, Vector(i), Vector(j), None, aux_tensors) if mask_mod else True))

    return attend(q, k, v, causal, window_size[0], None, softcap, score_mod and score, block_sparse_tensors and visible)


def listed(counts, indices):
    seen = torch.arange(indices.shape[1]) < counts[:, None]
    return torch.zeros_like(seen).scatter(1, indices.long(), seen)


class Vector(torch.Tensor):
    """A kernel's function takes element 0 of its index vectors to look a value up. Here that stands for them all."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __getitem__(self, index):
        return self.as_subclass(torch.Tensor)


def mla_decode(q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, *, causal, use_legacy):
    k = unpaged(k_cache, block_table)
    return attend(q, k, k[..., :head_dim_v], causal, lengths=cache_seqlens), None


def mla_sparse(q, kv, indices, sm_scale, *, use_legacy):
    k = kv[indices[:, 0]]
    return attend(q[:, None], k, k[..., :512], scale=sm_scale)[:, 0], None, None


def install(monkeypatch):
    for name in ("require_gpu", "require_nvidia"):
        monkeypatch.setattr(hardware, name, lambda *_: None)
    for name in sdpa.KERNELS:
        monkeypatch.setitem(sdpa.KERNELS, name, SDPBackend.MATH)
    monkeypatch.setattr(fa3, "operators", lambda: SimpleNamespace(fwd=fa3_fwd, bwd=fa3_bwd))
    # Only attn's FlexAttention trains on a CPU, and attn's xformers runs there.
    monkeypatch.setattr(flex, "compiled", lambda function: getattr(attn, function.__name__, function))
    split_k = SimpleNamespace(FwOp=None)
    dispatch = SimpleNamespace(_dispatch_fw=lambda call, needs_gradient: SimpleNamespace(NAME="stand-in"))
    package = SimpleNamespace(**vars(fmha) | {"triton_splitk": split_k, "dispatch": dispatch})
    monkeypatch.setattr(xformers, "package", lambda: package)
    modules = {
        "fa3_fwd_interface": {
            "flash_attn_func": fa3_func,
            "flash_attn_varlen_func": partial(packed, fa3_func),
            "flash_attn_with_kvcache": lambda *x, cache_seqlens, causal: attend(*x, causal, lengths=cache_seqlens),
        },
        "flash_attn.cute": {
            "flash_attn_func": lambda *x, **arguments: (fa4_dense(*x, **arguments), None),
            "flash_attn_varlen_func": lambda *x, **arguments: (packed(fa4_dense, *x, **arguments), None),
        },
        "flash_attn.cute.block_sparsity": {"BlockSparseTensorsTorch": lambda *lists, block_size: lists},
        "flash_attn.cute.utils": {"scalar_to_ssa": lambda value, dtype: value},
        "cutlass": {"Float32": torch.float32, "Int32": torch.int32, "cute": SimpleNamespace(jit=lambda f: f)},
        "flash_mla": {
            "get_mla_metadata": lambda: (object(), None),
            "flash_mla_with_kvcache": mla_decode,
            "flash_mla_sparse_fwd": mla_sparse,
        },
    }
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=None, **contents))
