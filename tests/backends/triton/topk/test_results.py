"""Attention under a TopKMask, on each backend that takes it, against float64 attention under its dense form."""

import math

import pytest
import torch

import attn
from attn.bias import ALiBi, BlockDiagonalCausalMask, LowerTriangularFromBottomRightMask, SequenceMask, TopKMask
from tests.harness import BACKENDS, DEVICE, watching

GATHERS = {"triton_tiled": "triton_topk", "reference": "reference_topk"}
on_each = pytest.mark.parametrize("backend", [name for name in GATHERS if name in BACKENDS])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def lists(*shape, keys):
    """With repeats, and entries on both sides that are no key."""
    return torch.randint(-2, keys + 2, shape, dtype=torch.int32).to(DEVICE)


def dense_attention(query, key, value, bias, softcap=None, sinks=None):
    """`key` and `value` may be pages, with a column of `bias` for each of their rows."""
    if bias.shape[-1] != key.shape[1]:
        key, value = (each.flatten(0, 1)[None] for each in (key, value))
    key, value = (each.repeat_interleave(query.shape[2] // key.shape[2], 2) for each in (key, value))
    scores = torch.einsum("bmhk,bnhk->bhmn", query, key) * query.shape[-1] ** -0.5
    scores = (scores if softcap is None else softcap * (scores / softcap).tanh()) + bias
    sinks = scores.new_full(query.shape[2:3], -1e30) if sinks is None else sinks
    scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return torch.einsum("bhmn,bnhk->bmhk", scores.softmax(-1)[..., :-1], value), scores.logsumexp(-1)


def check(backend, query, key, value, mask, *, softcap=None, sinks=None, gradients=True):
    """`value` may be the width of a view of `key`. Rows that no query sees are NaN in the call."""
    rows = key.shape[1] if key.shape[0] == query.shape[0] else key.shape[0] * key.shape[1]
    bias = mask.materialize((query.shape[0], query.shape[2], query.shape[1], rows), torch.float64, DEVICE)
    unseen = bias.isneginf().all(1).all(1).view(*key.shape[:2], 1, 1)
    given = {"query": query, "key": key, "value": value, "sinks": sinks}
    dout, dlse = normal(*query.shape[:-1], 1), normal(*bias.shape[:-1])

    def results(dtype, attend):
        leaves = {name: x.to(dtype or x.dtype).clone() for name, x in given.items() if isinstance(x, torch.Tensor)}
        for name, leaf in leaves.items():
            if name in ("key", "value") and dtype is None:
                leaf.masked_fill_(unseen, math.nan)
            leaf.requires_grad_(gradients)
        v = leaves["value"] if "value" in leaves else leaves["key"][..., :value]
        out, lse = attend(leaves["query"], leaves["key"], v, softcap=softcap, sinks=leaves.get("sinks"))
        lse = torch.where(lse < -1e29, 0, lse)
        loss = (out * dout * torch.linspace(-1, 1, out.shape[-1], device=DEVICE)).sum() + (lse * dlse).sum()
        found = torch.autograd.grad(loss, list(leaves.values())) if gradients else ()
        return {"out": out, "lse": lse, **dict(zip(leaves, found, strict=False))}

    with watching() as launches:
        ours = results(
            None, lambda *x, **o: attn.memory_efficient_attention(*x, mask, op=backend, return_lse=True, **o)
        )
    assert {launch.implementation for launch in launches} == {GATHERS[backend]}
    for name, exact in results(torch.float64, lambda *x, **o: dense_attention(*x, bias, **o)).items():
        bound = max(3 * torch.finfo(query.dtype).eps, 2e-5) * exact.abs().max().item()
        torch.testing.assert_close(ours[name].double(), exact, atol=bound, rtol=0, msg=lambda m, n=name: f"{n}: {m}")


def paged(lengths, starts, **options):
    tables = torch.randperm(4 * len(lengths), dtype=torch.int32).view(-1, 4).to(DEVICE)
    return SequenceMask(
        cu_seqlens_q=ints(starts), key_lengths=ints(lengths), block_tables=tables, page_size=8, **options
    )


@on_each
def test_a_batch_with_a_list_for_each_kv_head_and_an_empty_row(backend):
    indices = lists(2, 2, 2, 70, keys=90).long()
    indices[0, 1] = -1
    indices[1, 0, :, :3] = torch.tensor([2**32 + 1, -(2**32) + 1, 2**31])  # not to be cut to 32 bits
    check(backend, normal(2, 2, 6, 24), normal(2, 90, 2, 24), normal(2, 90, 2, 40), TopKMask(indices))


@on_each
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_mla_on_pages_with_sinks_and_a_softcap(backend, dtype):
    heads = 128 if dtype is torch.bfloat16 and (DEVICE.type != "cpu" or backend == "reference") else 20
    mask = paged([30, 0, 9], [0, 1, 1, 2], causal=True) + TopKMask(lists(1, 3, 12, keys=20))
    query, cache = normal(1, 3, heads, 576, dtype=dtype), normal(12, 8, 1, 576, dtype=dtype)
    check(backend, query, cache, 512, mask, softcap=3.0, sinks=normal(heads))


@on_each
def test_packed_causal_sequences_with_alibi_and_tensor_terms(backend):
    mask = BlockDiagonalCausalMask.from_seqlens([2, 3], device=DEVICE) + ALiBi(normal(4).abs()) + normal(4, 5, 5)
    mask = (mask & (normal(5, 5) > -1)) + TopKMask(lists(1, 5, 8, keys=3)[..., ::2])
    check(backend, *(normal(1, 5, heads, 16, dtype=torch.float16) for heads in (4, 1, 1)), mask)


@on_each
def test_a_long_list_of_one_query_is_split(backend):
    mask = SequenceMask(key_lengths=ints([400]), window_left=350) + TopKMask(lists(1, 1, 300, keys=450))
    query, key, value = normal(1, 1, 4, 16), *normal(2, 1, 450, 1, 16)
    check(backend, query, key, value, mask, sinks=normal(4), gradients=False)


@on_each
def test_listing_every_key_changes_nothing_under_dropout_and_groups(backend):
    inputs = [normal(2, rows, 2, heads, 16).requires_grad_() for rows, heads in ((2, 2), (6, 1), (6, 1))]
    causal, every_key = LowerTriangularFromBottomRightMask(), torch.randperm(6).to(DEVICE).expand(2, 2, 6)

    def results(mask, op):
        torch.manual_seed(1)
        out = attn.memory_efficient_attention(*inputs, mask, p=0.3, op=op)
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    expected = results(causal, "reference")
    torch.testing.assert_close(results(causal + TopKMask(every_key), backend), expected, atol=1e-4, rtol=1e-4)


@on_each
def test_a_quantized_cache(backend):
    query, mask = normal(1, 2, 4, 32), TopKMask(lists(1, 2, 9, keys=20))
    key, value = (attn.QuantizedKV.quantize(normal(1, 20, 2, 32), format) for format in ("int4", "fp8_e4m3"))
    expected, _ = dense_attention(query, key.dequantize(), value.dequantize(), mask.materialize((2, 20), device=DEVICE))
    out = attn.memory_efficient_attention(query, key, value, mask, op=backend)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)


def test_a_tensor_bias_gets_its_gradient_from_the_reference():
    inputs, chosen = normal(3, 2, 5, 2, 16), TopKMask(lists(2, 5, 4, keys=5))
    bias = normal(2, 1, 5).requires_grad_()
    ours = attn.memory_efficient_attention(*inputs, chosen + bias)
    dense, _ = dense_attention(*inputs, chosen.materialize((2, 2, 5, 5), device=DEVICE) + bias)
    gradients = [torch.autograd.grad(out.square().sum(), bias) for out in (ours, dense)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_empty_lists_give_empty_rows():
    out, lse = attn.memory_efficient_attention(*normal(3, 1, 2, 2, 16), TopKMask(ints([[[], []]])), return_lse=True)
    assert not out.any() and lse.isneginf().all()


@pytest.mark.parametrize(("target", "forward"), [("sm_90", "cuda_topk"), ("gfx942", "triton_topk")])
def test_a_gpu_takes_a_gather_kernel_and_the_others_refuse(target, forward):
    query, key = torch.zeros(1, 4, 64, 576, dtype=torch.bfloat16), torch.zeros(1, 9, 1, 576, dtype=torch.bfloat16)
    arguments = query, key, key[..., :512], TopKMask(torch.zeros(1, 4, 3, dtype=torch.int32))
    chosen = attn.explain(*arguments, target=target)
    assert (chosen.forward_implementation, chosen.backward_implementation) == (forward, "triton_topk")
    for name in ("split_k", "rocm_qr"):
        assert "does not take a TopKMask" in chosen.forward_reasons[name]
    torch.use_deterministic_algorithms(True)
    try:
        assert attn.explain(*arguments, target=target).backward_implementation == "reference_topk"
    finally:
        torch.use_deterministic_algorithms(False)
