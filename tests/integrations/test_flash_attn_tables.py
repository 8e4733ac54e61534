"""Tables that the aliases restate before attention sees them. A wrong one must not become another that looks right."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from attn.integrations.flash_attn import _checks
from attn.integrations.flash_attn.flash_attn_interface import _flash_attn_varlen_forward
from attn.integrations.flash_attn_3 import flash_attn_interface as fa3
from tests.integrations.flash_reference import DEVICE, ints, randn


def varlen(qkv, **options):
    return fa3.flash_attn_varlen_func(*qkv, ints([0, 2, 6]), ints([0, 2, 6]), 4, 4, **options)


def left_padded(qkv, first, used):
    tables = {"leftpad_k": ints([first, 0]), "seqused_k": ints([used, 4])}
    return _flash_attn_varlen_forward(*qkv, ints([0, 2, 6]), ints([0, 2, 6]), 4, 4, 0.0, None, False, **tables)[0]


def cached(qkv, first, length):
    q, k, v = qkv.unflatten(1, (2, 3))
    tables = {"cache_leftpad": ints([first, 0]), "cache_seqlens": ints([length, 3])}
    return fa3.flash_attn_with_kvcache(q[:, :2], k, v, attention_chunk=2, **tables).flatten(0, 1)


# Each spoils the first sequence, which has two queries, if `wrong`.
CALLS = {
    "seqused_k in chunks": lambda qkv, wrong: varlen(qkv, seqused_k=ints([2 + wrong, 4]), attention_chunk=8),
    "negative seqused_k in chunks": lambda qkv, wrong: varlen(qkv, seqused_k=ints([-wrong, 4]), attention_chunk=8),
    "seqused_q": lambda qkv, wrong: varlen(qkv, seqused_q=ints([2 + wrong, 4])),
    "negative seqused_q": lambda qkv, wrong: varlen(qkv, seqused_q=ints([-wrong, 4])),
    "seqused_k after left padding": lambda qkv, wrong: left_padded(qkv, 1, 2 + wrong),
    "cache_seqlens in chunks": lambda qkv, wrong: cached(qkv, 0, 3 + wrong),
    "cache_leftpad in chunks": lambda qkv, wrong: cached(qkv, -wrong, 3),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_sequence_never_reaches_into_its_neighbour(name):
    qkv = randn(3, 6, 2, 32)
    expected = CALLS[name](qkv, False)
    assert expected.isfinite().all()
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="sequence 0"):
            CALLS[name](qkv, True)
    else:
        found = CALLS[name](qkv, True)
        assert found[:2].isnan().all() and torch.equal(found[2:], expected[2:])


@pytest.mark.parametrize("name", CALLS)
def test_a_table_that_the_host_does_not_read_stays_wrong_when_it_is_restated(name, monkeypatch):
    monkeypatch.setattr(_checks, "can_read", lambda tensor: False)
    try:
        assert CALLS[name](randn(3, 6, 2, 32), True)[:2].isnan().all()
    except ValueError as error:
        assert "sequence" in str(error)


@pytest.mark.parametrize("bounds", [[0, 2, 5], [0, 3, 2], [-1, 1, 3]])
def test_new_keys_that_are_not_there_are_neither_stored_nor_read(bounds):
    q, new, cache = randn(2, 1, 2, 32), randn(2, 3, 2, 32), randn(2, 2, 8, 2, 32)
    before = cache.clone()

    def run():
        return fa3.flash_attn_with_kvcache(q, *cache, *new, cache_seqlens=ints([1, 2]), cu_seqlens_k_new=ints(bounds))

    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="cu_seqlens_k_new"):
            run()
    else:
        assert run().isnan().all()
    assert torch.equal(cache, before)


def test_a_transform_may_hide_the_tables():
    q, used = randn(2, 4, 2, 32), ints([[4, 2], [1, 3]])

    def run(used):
        return fa3.flash_attn_varlen_func(q, q, q, None, None, 4, 4, seqused_q=used)

    torch.testing.assert_close(torch.vmap(run)(used), torch.stack([run(each) for each in used]))


@pytest.mark.skipif(DEVICE != "cpu", reason="only a CPU's lengths are read")
def test_a_tracer_is_not_asked_whether_new_keys_fit():
    q, new, cache = randn(2, 1, 2, 32), randn(2, 2, 1, 2, 32), randn(2, 2, 8, 2, 32)

    def run(cache, lengths):
        return fa3.flash_attn_with_kvcache(q, cache[0], cache[1], *new, cache_seqlens=lengths)

    traced = make_fx(run)(cache.clone(), ints([1, 2]))
    assert torch.equal(traced(cache.clone(), ints([7, 3])), run(cache.clone(), ints([7, 3])))


def test_a_tracer_is_not_asked_for_the_scale():
    q, new, cache = randn(2, 1, 2, 32), randn(2, 2, 1, 2, 32), randn(2, 2, 8, 2, 32)

    def run(cache, scale):
        return fa3.flash_attn_with_kvcache(q, cache[0], cache[1], *new, cache_seqlens=3, softmax_scale=scale)

    traced, scale = make_fx(run)(cache.clone(), torch.tensor(1.0)), torch.tensor(0.25)
    torch.testing.assert_close(traced(cache.clone(), scale), run(cache.clone(), scale))


def test_a_trace_does_not_count_on_k_lying_beside_v():
    q, qv, k, v = randn(2, 1, 4, 32), randn(2, 1, 4, 64), randn(2, 9, 1, 32), randn(2, 9, 1, 64)

    def run(v, k):
        return fa3.flash_attn_with_kvcache(q, k, v, qv=qv)

    torch.testing.assert_close(make_fx(run)(*randn(2, 9, 1, 96).split([64, 32], -1))(v, k), run(v, k))
