"""The dense, packed and varlen functions of FlashAttention-2 and -3, and the passes run by hand."""

import inspect
import math

import pytest
import torch

import attn
from attn.integrations import flash_attn as fa2
from attn.integrations.flash_attn import flash_attn_interface as passes
from attn.integrations.flash_attn_3 import flash_attn_interface as fa3
from tests.backends.cuda import without_gpu
from tests.integrations.flash_reference import (
    DEVICE,
    close,
    each_sequence,
    ints,
    poisoned,
    randn,
    starts,
    with_gradients,
)

K = 32
QUERIES, KEYS = [5, 0, 9, 3, 2], [7, 4, 6, 3, 0]
SHARED = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.3},
    "window": {"window_size": [2, 1]},
    "right side only": {"window_size": (-1, 2)},
    "causal overwrites the right side": {"causal": 1, "window_size": (3, 3), "softcap": 2.0},
}
CASES = [
    pytest.param(fa, options, id=f"{n} {name}") for n, fa in ((2, fa2), (3, fa3)) for name, options in SHARED.items()
]
CASES += [
    pytest.param(fa3, {"attention_chunk": 4}, id="chunks"),
    pytest.param(fa3, {"attention_chunk": 3, "causal": True, "window_size": (1, 0)}, id="causal chunks"),
    pytest.param(fa3, {"attention_chunk": 1000}, id="one chunk"),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batched(queries=6, keys=9, grad=True):
    return randn(2, queries, 4, K, grad=grad), randn(2, keys, 2, K, grad=grad), randn(2, keys, 2, K, grad=grad)


def packed(grad=True):
    return randn(sum(QUERIES), 4, K, grad=grad), randn(sum(KEYS), 2, K, grad=grad), randn(sum(KEYS), 2, K, grad=grad)


def lengths():
    return starts(QUERIES), starts(KEYS), max(QUERIES), max(KEYS)


def exact_packed(q, k, v, **options):
    return each_sequence(q.split(QUERIES), k.split(KEYS), v.split(KEYS), torch.cat, **options)


def agree(ours, exact, leaves):
    close(ours[1], exact[1])
    close(with_gradients(ours[0], leaves), with_gradients(exact[0], leaves))


@pytest.mark.parametrize("shape", [(6, 9), (9, 5)])
@pytest.mark.parametrize(("fa", "options"), CASES)
def test_dense(fa, options, shape):
    qkv = batched(*shape)
    agree(fa.flash_attn_func(*qkv, **options, return_attn_probs=True), each_sequence(*qkv, **options), qkv)
    close(fa.flash_attn_func(*qkv, **options), each_sequence(*qkv, **options)[0])


@pytest.mark.parametrize(("fa", "options"), CASES)
def test_varlen(fa, options):
    qkv = packed()
    exact = exact_packed(*qkv, **options)
    agree(fa.flash_attn_varlen_func(*qkv, *lengths(), **options, return_attn_probs=True), exact, qkv)
    close(fa.flash_attn_varlen_func(*qkv, *lengths()[:2], ints(9), torch.tensor(7), **options), exact[0])


@pytest.mark.parametrize("causal", [False, True])
def test_alibi_by_head_or_by_sequence(causal):
    qkv, options = batched(), {"alibi_slopes": torch.rand(4, device=DEVICE, requires_grad=True), "causal": causal}
    agree(fa2.flash_attn_func(*qkv, **options, return_attn_probs=True), each_sequence(*qkv, **options), qkv)
    qkv, options = packed(), {"alibi_slopes": torch.rand(5, 4, device=DEVICE), "causal": causal}
    ours = fa2.flash_attn_varlen_func(*qkv, *lengths(), **options, return_attn_probs=True)
    agree(ours, exact_packed(*qkv, **options), qkv)


@pytest.mark.parametrize("fa", [fa2, fa3])
def test_sinks(fa):
    sinks = torch.randn(4, device=DEVICE, requires_grad=True)
    qkv = batched()
    agree(fa.flash_attn_func(*qkv, s_aux=sinks, return_attn_probs=True), each_sequence(*qkv, s_aux=sinks), [sinks])
    close(fa.flash_attn_with_kvcache(*qkv, s_aux=sinks), each_sequence(*qkv, s_aux=sinks)[0])
    qkv = packed()
    close(fa.flash_attn_varlen_func(*qkv, *lengths(), s_aux=sinks), exact_packed(*qkv, s_aux=sinks)[0])


def test_the_packed_functions_take_their_options_by_position():
    qkv, q, slopes = randn(2, 7, 3, 2, K, grad=True), randn(2, 7, 4, K), torch.rand(2, device=DEVICE)
    named = {"softmax_scale": 0.2, "causal": True, "window_size": (3, -1), "softcap": 1.5}
    cu, flat = starts([7, 7]), qkv.flatten(0, 1)

    def check(out, *inputs, **more):
        exact = each_sequence(*inputs, **named, **more)[0]
        close(with_gradients(out.view(exact.shape), qkv), with_gradients(exact, qkv))

    options = 0.0, *named.values()
    check(fa2.flash_attn_qkvpacked_func(qkv, *options, slopes), *qkv.unbind(2), alibi_slopes=slopes)
    check(fa2.flash_attn_varlen_qkvpacked_func(flat, cu, 7, *options, slopes), *qkv.unbind(2), alibi_slopes=slopes)
    check(fa2.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *options), q, *qkv.unbind(2)[1:])
    out = fa2.flash_attn_varlen_kvpacked_func(q.flatten(0, 1), flat[:, 1:], cu, cu, 7, 7, *options)
    check(out, q, *qkv.unbind(2)[1:])
    check(fa3.flash_attn_qkvpacked_func(qkv, 0.2, True, None, None, None, (3, -1), 0, 1.5), *qkv.unbind(2))
    check(
        fa3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), **named, num_heads_q=4), *qkv.flatten(2, 3).split([4, 1, 1], 2)
    )


def test_varlen_through_a_block_table():
    q, (k, v), table = packed()[0], randn(2, 12, 4, 2, K), torch.randperm(12, device=DEVICE)[:10].int().view(5, 2)
    ks, vs = ([x[row].flatten(0, 1)[:length] for row, length in zip(table, KEYS, strict=True)] for x in (k, v))
    out = fa2.flash_attn_varlen_func(q, k, v, *lengths(), causal=True, block_table=table)
    close(out, each_sequence(q.split(QUERIES), ks, vs, torch.cat, causal=True)[0])


def test_dropout_drops_and_rescales():
    q, k, v = randn(4, K, 2, K), randn(4, K, 2, K), torch.eye(K).to(randn(1))[None, :, None].expand(4, -1, 2, -1)
    out, weights = fa2.flash_attn_func(q, k, v, 0.25), each_sequence(q, k, v)[0]
    close(out, weights * (out != 0) / 0.75)
    assert 0.7 < (out != 0).float().mean() < 0.8
    with pytest.raises(NotImplementedError, match=r"return_attn_probs=True with dropout_p=0\.25"):
        fa2.flash_attn_func(q, k, v, 0.25, return_attn_probs=True)


@pytest.mark.parametrize("fa", [fa2, fa3])
def test_a_deterministic_backward_pass_repeats_and_leaves_torchs_switch_alone(fa):
    length = 2048 if DEVICE == "cuda" else 40
    qkv = batched(length, length)
    first, *others = (with_gradients(fa.flash_attn_func(*qkv, deterministic=True), qkv) for _ in range(4))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
    close(first, with_gradients(fa.flash_attn_func(*qkv), qkv))
    assert not torch.are_deterministic_algorithms_enabled()


def test_autocast_changes_nothing():
    qkv = batched()
    with torch.autocast(DEVICE, torch.bfloat16):
        out = fa2.flash_attn_func(*qkv)
    assert out.dtype is qkv[0].dtype and torch.equal(out, fa2.flash_attn_func(*qkv))


@pytest.mark.parametrize("chunk", [0, 2])
def test_unused_rows_set_the_diagonal_and_leak_nothing(chunk):
    used_q, used_k, options = [3, 0, 4, 3, 1], [7, 2, 3, 1, 0], {"causal": True, "attention_chunk": chunk}
    qkv = q, k, v = packed()
    layouts = (q, QUERIES, used_q), (k, KEYS, used_k), (v, KEYS, used_k)
    kept = [
        torch.cat([torch.arange(n) < used for n, used in zip(*rest, strict=True)]).to(DEVICE) for _, *rest in layouts
    ]
    dirty = [x.masked_fill(~keep[:, None, None], math.nan) for x, keep in zip(qkv, kept, strict=True)]
    out, lse = fa3.flash_attn_varlen_func(
        *dirty, *lengths(), ints(used_q), ints(used_k), **options, return_attn_probs=True
    )
    parts = [x[keep].split(used) for (x, _, used), keep in zip(layouts, kept, strict=True)]
    agree((out[kept[0]], lse[:, kept[0]]), each_sequence(*parts, torch.cat, **options), qkv)
    assert not out[~kept[0]].any()


def test_unused_rows_of_a_padded_batch():
    q, k, v = batched()
    out = fa3.flash_attn_varlen_func(q, k, v, None, None, None, None, ints([6, 2]), ints([9, 5]), causal=True)
    close(out[1, :2], each_sequence(q[1:, :2], k[1:, :5], v[1:, :5], causal=True)[0][0])


def test_qv_adds_a_product_with_the_values():
    (q, k, _), v, qv = packed(), randn(sum(KEYS), 2, 2 * K, grad=True), randn(sum(QUERIES), 4, 2 * K, grad=True)
    ours = fa3.flash_attn_varlen_func(q, k, v, *lengths(), qv=qv, return_attn_probs=True)
    agree(ours, exact_packed(q, k, v, qvs=qv.split(QUERIES)), [q, k, v, qv])
    q, qv, (v, k) = randn(2, 1, 4, K), randn(2, 1, 4, 2 * K), randn(2, 9, 1, 3 * K).split([2 * K, K], -1)
    close(fa3.flash_attn_with_kvcache(q, k, v, qv=qv), each_sequence(q, k, v, qvs=qv)[0])


@pytest.mark.parametrize("varlen", [False, True])
def test_fp8_inputs_are_descaled_by_sequence_and_kv_head(varlen):
    codes = [x.to(torch.float8_e4m3fn) for x in (packed(grad=False) if varlen else batched(grad=False))]
    descales = torch.rand(3, 5 if varlen else 2, 2, device=DEVICE) + 0.5
    parts = [x.float().split(n) if varlen else x.float() for x, n in zip(codes, (QUERIES, KEYS, KEYS), strict=True)]
    numbers = [
        [x * scale.repeat_interleave(x.shape[1] // 2)[:, None] for x, scale in zip(*pair, strict=True)]
        for pair in zip(parts, descales, strict=True)
    ]
    options = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    out = (
        fa3.flash_attn_varlen_func(*codes, *lengths(), **options) if varlen else fa3.flash_attn_func(*codes, **options)
    )
    assert out.dtype is torch.bfloat16
    close(out, each_sequence(*numbers, torch.cat if varlen else torch.stack)[0], 3e-2)


def test_combine():
    q, k, v = batched(grad=False)
    parts = [fa3.flash_attn_func(q, k[:, rows], v[:, rows], return_attn_probs=True) for rows in (slice(4), slice(4, 9))]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    target = poisoned(*q.shape)
    out, lse = fa3.flash_attn_combine(outs.float(), lses.mT, target, q.dtype)
    assert out is target
    close((out, lse.mT), each_sequence(q, k, v))


def test_a_ring_runs_the_passes_by_hand():
    qkv = q, k, v = batched()
    options = 0.0, K**-0.5, False, -1, -1, 0.0, None
    halves = [(k[:, rows], v[:, rows]) for rows in (slice(4), slice(4, 9))]
    outs, lses, *_ = zip(*(passes._wrapped_flash_attn_forward(q, *kv, *options, False) for kv in halves), strict=True)
    out, lse = fa3.flash_attn_combine(torch.stack(outs), torch.stack(lses).mT)
    dout, dqs, dkv = randn(*q.shape), poisoned(2, *q.shape), poisoned(2, 9, 2, 2, K)
    for kv, dq, target in zip(halves, dqs, dkv.split([4, 5], 1), strict=True):
        rows = passes._wrapped_flash_attn_backward(dout, q, *kv, out, lse.mT, dq, *target.unbind(2), *options, False)
    close((dqs.sum(0), *dkv.unbind(2)), torch.autograd.grad(each_sequence(*qkv)[0], qkv, dout.double()))
    close(rows, (dout * out).sum(-1).mT)


def test_the_varlen_passes_replay_dropout():
    qkv, options = packed(), (0.3, 0.2, True, 4, -1, 3.0, torch.rand(4, device=DEVICE))
    out, lse, _, rng_state = passes._flash_attn_varlen_forward(*qkv, *lengths(), *options)
    dout, gradients = randn(*out.shape), [poisoned(*x.shape) for x in qkv]
    passes._flash_attn_varlen_backward(dout, *qkv, out, lse, *gradients, *lengths(), *options, True, rng_state)
    # The output is linear in V, so the two products agree only if both passes dropped the same weights.
    close((dout.double() * out).sum(), (gradients[2].double() * qkv[2]).sum(), 0.1 if DEVICE == "cuda" else 1e-4)
    close(
        lse,
        exact_packed(*qkv, softmax_scale=0.2, causal=True, window_size=(4, 0), softcap=3, alibi_slopes=options[6])[1],
    )
    with pytest.raises(ValueError, match="rng_state"):
        passes._flash_attn_varlen_backward(dout, *qkv, out, lse, *gradients, *lengths(), *options, True)


def test_the_varlen_pass_takes_part_of_each_sequences_keys():
    (q, k, v), first, end = packed(grad=False), [2, 0, 1, 3, 0], [6, 4, 3, 3, 0]
    ours = passes._flash_attn_varlen_forward(
        q, k, v, *lengths(), 0.0, None, True, leftpad_k=ints(first), seqused_k=ints(end)
    )
    ks, vs = ([x[a:b] for x, a, b in zip(whole.split(KEYS), first, end, strict=True)] for whole in (k, v))
    close(ours[:2], each_sequence(q.split(QUERIES), ks, vs, torch.cat, causal=True))


def test_signatures_are_the_ones_that_hosts_inspect():
    def names(function):
        return " ".join(inspect.getfullargspec(function).args)

    options = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    bounds = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    assert names(fa2.flash_attn_func) == f"q k v {options}"
    assert names(fa2.flash_attn_varlen_func) == f"q k v {bounds} {options} block_table"
    assert names(fa3.flash_attn_varlen_func) == (
        f"q k v {bounds} seqused_q seqused_k softmax_scale causal qv q_descale k_descale v_descale window_size "
        "attention_chunk softcap num_splits pack_gqa deterministic sm_margin return_attn_probs"
    )


def test_both_compile_into_one_graph():
    def layer(qkv, cu):
        dense = fa2.flash_attn_qkvpacked_func(qkv, causal=True, window_size=(2, 0))
        return dense.flatten(0, 1) + fa3.flash_attn_varlen_func(*qkv.flatten(0, 1).unbind(1), cu, cu, cu[1], cu[1])

    compiled, qkv, cu = (
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
        randn(2, 5, 3, 2, K, grad=True),
        starts([7, 3]),
    )
    close(with_gradients(compiled(qkv, cu), qkv), with_gradients(layer(qkv, cu), qkv))


def test_bad_input_is_named():
    (q, k, v), rows, (cu_q, cu_k, *longest) = batched(), packed(), lengths()
    for call, message in (
        (lambda: fa2.flash_attn_func(*rows), r"q must be a tensor \[batch, length"),
        (lambda: fa3.flash_attn_func(q[None], k[None], v[None]), r"q must be a tensor \[batch, length"),
        (lambda: fa2.flash_attn_varlen_func(q, k, v, *lengths()), r"q must be a tensor \[tokens"),
        (lambda: fa2.flash_attn_varlen_func(*rows, None, None, *longest), "cu_seqlens_q must be"),
        (lambda: fa3.flash_attn_varlen_func(*rows, cu_q, None, *longest), "cu_seqlens_k must be"),
        (lambda: fa2.flash_attn_varlen_func(*rows, cu_q.long(), cu_k, *longest), "cu_seqlens_q must be"),
        (lambda: fa2.flash_attn_varlen_func(*rows, cu_q, cu_k[1:], *longest), "cu_seqlens_k must have 6 entries"),
        (lambda: fa2.flash_attn_varlen_func(*rows, cu_q[:0], cu_k[:0], *longest), "cu_seqlens_q must have one"),
        (lambda: fa3.flash_attn_varlen_func(*rows, cu_q, cu_k, 9, -1), "max_seqlen_k must be at least 0"),
        (lambda: fa3.flash_attn_varlen_func(*rows, cu_q, cu_k, 9.5, 7), "max_seqlen_q must be an int"),
        (lambda: fa2.flash_attn_qkvpacked_func(q), r"qkv must be a tensor \[batch, length, 3, heads"),
        (lambda: fa3.flash_attn_qkvpacked_func(q, num_heads_q=3), "num_heads_q is 3"),
        (lambda: fa2.flash_attn_func(q, k, v, window_size=4), "window_size must be two ints"),
        (lambda: fa2.flash_attn_func(q, k, v, softcap=math.nan), "softcap"),
        (lambda: fa3.flash_attn_func(q, k, v, attention_chunk=-2), "attention_chunk"),
        (lambda: fa3.flash_attn_func(q, k, v, qv=k), "qv must be"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu():
    rows, (cu_q, cu_k, *_), (q, k, v), new = packed(), lengths(), batched(1, 16, grad=False), randn(2, 1, 2, K)
    longest, used, cached, (cos, sin) = ints(9), ints(QUERIES), ints([3, 8]), randn(2, 16, 8)

    def calls():
        fa2.flash_attn_varlen_func(*rows, cu_q, cu_k, longest, longest, causal=True).sum().backward()
        fa3.flash_attn_varlen_func(*rows, cu_q, cu_k, longest, longest, used, attention_chunk=4)
        fa2.flash_attn_with_kvcache(q, k, v, new, new, cos, sin, cached)
        fa2.flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=5)

    calls()
    torch.cuda.set_sync_debug_mode("error")
    try:
        calls()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(v[:, 5], new[:, 0])


def test_the_alias_launches_only_the_native_calls_kernel(monkeypatch):
    started = without_gpu.pretend(monkeypatch.setattr)
    operands = torch.zeros(3, 4, 1024, 16, 128, dtype=torch.bfloat16)
    fa2.flash_attn_func(*operands, causal=True)
    attn.memory_efficient_attention(*operands, attn.bias.LowerTriangularMask())
    alias, native = ((each.name, each.blocks, each.layout) for each in started)
    assert alias == native
