"""After `warm_up`, a load of mixed lengths meets no kernel that is new."""

import dataclasses
import itertools
import random
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import attn
from attn import dispatch
from attn.api import warming
from attn.bias import SequenceMask
from attn.core.prepared import CACHE
from attn.core.target import target_named
from attn.ops import preparing
from tests.backends.cuda import without_gpu
from tests.backends.triton_compile import compile_for

TOKENS, SEQUENCES, KEYS, PAGE = 512, 40, 2048, 16
ENTRIES = dispatch.PRIORITY, dispatch.DECODERS  # before `compile_for` takes the CUDA decoder out


class Layer(NamedTuple):
    heads: int = 8
    kv_heads: int = 2
    head_dim: int = 128
    window: int | None = None
    value_dim: int | None = None  # V is then a view of K, as in MLA
    format: str | None = None


def server(layer, device):
    """Its step, and its largest mask."""
    query = torch.zeros(1, TOKENS, layer.heads, layer.head_dim, dtype=torch.bfloat16, device=device)
    cache = query.new_zeros(2, 4, PAGE, layer.kv_heads, layer.head_dim)
    if layer.format:
        cache = [attn.QuantizedKV.quantize(each, layer.format) for each in cache]
    elif layer.value_dim:
        cache = cache[0], cache[0, ..., : layer.value_dim]
    table = torch.zeros(SEQUENCES + 1, dtype=torch.int32, device=device)
    pages = {"block_tables": table.new_zeros(SEQUENCES, KEYS // PAGE), "page_size": PAGE}
    bounds = {"max_seqlen_q": TOKENS, "max_seqlen_k": KEYS, "causal": True, "window_left": layer.window}
    largest = SequenceMask(cu_seqlens_q=table, key_lengths=table[:-1], **pages, **bounds)
    return lambda tokens, mask: attn.memory_efficient_attention(query[:, :tokens], *cache, mask), largest


def serve(step, largest, steps):
    """Decodes, drafts and prefills, with sizes that are spread evenly over their logarithms."""
    chance = random.Random(0)

    def up_to(most):
        return round(most ** chance.random())

    for _ in range(steps):
        count, usual = up_to(SEQUENCES), chance.choice([1, 1, up_to(8)])
        queries = [usual] * (count - 1)
        queries.append(chance.choice([usual, up_to(TOKENS - sum(queries))]))
        keys = [max(each, up_to(KEYS)) for each in queries]
        mask = dataclasses.replace(
            largest,
            cu_seqlens_q=largest.cu_seqlens_q.new_tensor([0, *itertools.accumulate(queries)]),
            key_lengths=largest.key_lengths.new_tensor(keys),
            block_tables=largest.block_tables[:count],
            max_seqlen_q=max(queries),
            max_seqlen_k=max(keys),
        )
        step(sum(queries), mask)


def kernels_asked_for(function, compile_triton):
    """Of either compiler, while `function` runs."""
    from triton import JITFunction

    from attn.backends.cuda import launch

    met, find = set(), launch._kernel_of

    def noted_cuda(variant, name, *others):
        met.add((name, variant))
        return find(variant, name, *others)

    def noted_triton(kernel, key, *others):
        met.add((kernel.fn.__name__, key))
        return compile_triton(kernel, key, *others)

    with (
        mock.patch.object(launch, "_kernel_of", noted_cuda),
        mock.patch.object(JITFunction, "_do_compile", noted_triton),
    ):
        function()
    return met


def warmed_and_served(layer, device, compile_triton):
    step, largest = server(layer, device)
    warmed = kernels_asked_for(lambda: attn.warm_up(step, largest, TOKENS), compile_triton)
    CACHE.clear()  # so that every launch is prepared, and asks for its kernels, again
    return warmed, kernels_asked_for(lambda: serve(step, largest, 120), compile_triton)


def on_a_pretended_gpu(target, layer):
    """Dispatch and Triton's specialisation are real. Nothing is compiled or launched."""
    from attn.backends.triton.decode import schedule

    without_gpu.pretend()
    dispatch.PRIORITY, dispatch.DECODERS = ENTRIES
    preparing.target_of = warming.target_of = lambda device: target_named(target)
    preparing._check_tables_on_a_cpu = lambda problem: None
    schedule.multiprocessors_of = lambda device: 132
    warmed, served = warmed_and_served(layer, "cpu", lambda *arguments: None)
    assert len(served) == 2 if layer.value_dim else len(served) > 2  # MLA has one kernel, and its combining one
    assert [name for name, _ in served - warmed] == []
    return []  # of launches for `compile_for`, which lends its process


LOADS = {
    "hopper": ("sm_90", Layer(6, 2, 64)),
    "hopper_int8": ("sm_90", Layer(head_dim=96, format="int8")),
    "hopper_mla": ("sm_90", Layer(16, 1, 576, value_dim=512)),
    "ampere_window": ("sm_80", Layer(window=300)),
}


@pytest.mark.slow
@pytest.mark.parametrize(("target", "layer"), LOADS.values(), ids=LOADS)
def test_a_mixed_load_asks_for_no_new_kernel(target, layer):
    pytest.importorskip("triton")
    compile_for(target, on_a_pretended_gpu, layer)


@pytest.mark.parametrize(("most_keys", "pages"), [(None, 4096), (131072, 8192)], ids=["no_bound", "too_wide"])
def test_the_copying_of_quantized_keys_is_warmed(most_keys, pages, monkeypatch):
    started = without_gpu.pretend(monkeypatch.setattr)
    monkeypatch.setattr(warming, "target_of", lambda device: target_named("sm_90"))
    monkeypatch.setattr(preparing, "_check_tables_on_a_cpu", lambda problem: None)
    query, table = torch.zeros(1, 512, 40, 128, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.int32)
    codes = attn.QuantizedKV(torch.zeros(4, PAGE, 8, 128, dtype=torch.int8), "int8", torch.ones(()))
    tables = {"cu_seqlens_q": table, "key_lengths": table[:1], "block_tables": table.new_zeros(1, pages)}
    largest = SequenceMask(**tables, page_size=PAGE, causal=True, max_seqlen_k=most_keys)

    def step(tokens, mask):
        attn.memory_efficient_attention(query[:, :tokens], codes, codes, mask, op="cuda_tiled")

    attn.warm_up(step, largest, 512)
    assert "attn_copy_keys" in {each.name for each in started}


@pytest.mark.gpu
def test_a_mixed_load_compiles_nothing_on_this_gpu():
    from triton import JITFunction

    warmed, served = warmed_and_served(Layer(), "cuda", JITFunction._do_compile)
    assert [name for name, _ in served - warmed] == []


def test_a_cpu_takes_one_step_and_the_tables_are_left_alone():
    step, largest = server(Layer(), "cpu")
    largest.cu_seqlens_q.fill_(7)
    outs = []
    attn.warm_up(lambda *batch: outs.append(step(*batch)), largest, TOKENS)
    assert [out.shape for out in outs] == [(1, 1, 8, 128)]
    assert (largest.cu_seqlens_q == 7).all()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        attn.warm_up(print, SequenceMask(causal=True), 8)
    with pytest.raises(ValueError, match="max_tokens must be at least 1"):
        attn.warm_up(print, server(Layer(), "cpu")[1], 0)
