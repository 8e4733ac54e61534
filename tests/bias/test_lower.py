"""`lower` against `materialize`, both against each class's rule, and what `lower` rejects."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attn import bias, memory_efficient_attention
from attn.bias._lower import is_paged, lower
from attn.core.mask import MAX_LENGTH, UNBOUNDED, MaskSpec
from tests.bias.masks import BUILDERS, CPU, ints, keys_seen, sample

META = torch.device("meta")
VARLEN = [cls for cls in BUILDERS if issubclass(cls, bias.VARLEN_BIASES)]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=3))
def test_lower_and_materialize_follow_the_rule(sequences):
    q_seqlen, kv_seqlen = [nq for nq, _ in sequences], [nq + more for nq, more in sequences]
    for cls, build in BUILDERS.items():
        built = build(q_seqlen, kv_seqlen)
        assert type(built.mask) is cls
        spec = lower(built.mask, *built.call)
        assert torch.equal(keys_seen(spec, *built.call[:3])[0], built.seen), cls
        assert torch.equal(built.mask.materialize(built.shape), built.seen.float().log()), cls
        assert is_paged(built.mask) == spec.paged
        if cls in VARLEN:
            assert (spec.max_q, spec.max_k) == (max(q_seqlen), max(kv_seqlen))
            assert spec.keys_overlap == ("Gappy" in cls.__name__ or spec.paged)


def test_the_samples_cover_every_class():
    assert {cls.__name__ for cls in (*BUILDERS, bias.TopKMask, bias.FunctionMask, bias.BlockSparseMask)} == {
        name for name in bias.__all__ if "Mask" in name
    }
    assert len(VARLEN) == 15


def test_tensors_pass_through_untouched():
    added, kept = torch.zeros(3, 4), torch.ones(4, dtype=torch.bool)
    assert lower(None, 2, 3, 4, CPU) == MaskSpec()
    assert lower(added, 2, 3, 4, CPU).bias is added
    assert lower(kept, 2, 3, 4, CPU).keep is kept


@pytest.mark.parametrize(("value", "named"), [(ints(1), "torch.int32"), ("causal", "str"), (True, "bool")])
def test_other_values_are_rejected(value, named):
    with pytest.raises(ValueError, match=f"attn_bias.*{named}"):
        lower(value, 1, 1, 1, CPU)


def test_huge_windows_are_clamped():
    assert lower(bias.LocalAttentionFromBottomRightMask(4, 2**40), 1, 9, 9, CPU)[:2] == (4, UNBOUNDED)
    assert lower(bias.LowerTriangularFromBottomRightLocalAttentionMask(2**63), 1, 9, 9, CPU)[:2] == (UNBOUNDED, 0)


def test_length_limits():
    for q_len, k_len in [(MAX_LENGTH + 1, 1), (1, MAX_LENGTH + 1)]:
        with pytest.raises(ValueError, match=str(MAX_LENGTH + 1)):
            query, key = (torch.empty(1, 1, 8).expand(1, rows, 8) for rows in (q_len, k_len))
            memory_efficient_attention(query, key, key)
    paged = bias.PagedBlockDiagonalPaddedKeysMask.from_seqlens([1], [1], ints([0, 1]), 16)
    assert lower(paged, 1, 1, 4 * MAX_LENGTH, CPU).paged  # The limit is on a sequence, not on the cache.
    paged.page_size = MAX_LENGTH
    with pytest.raises(ValueError, match="2 pages of"):
        lower(paged, 1, 1, MAX_LENGTH, CPU)


@pytest.mark.parametrize("cls", VARLEN, ids=lambda cls: cls.__name__)
def test_a_mask_that_disagrees_with_the_tensors(cls):
    built = sample(cls)
    _, q_len, k_len, _ = built.call
    for call, message in [
        ((2, q_len, k_len, CPU), "query has batch 2"),
        ((1, q_len - 1, k_len, CPU), f"query has {q_len - 1}"),
        ((1, q_len + 1, k_len, CPU), f"query has {q_len + 1}"),
        ((1, q_len, k_len - 1, CPU), f"key has {k_len - 1}"),
        ((1, q_len, k_len, META), "on cpu, but query is on meta"),
    ]:
        with pytest.raises(ValueError, match=message):
            lower(built.mask, *call)
    with pytest.raises(AssertionError):
        built.mask.materialize((q_len, built.shape[1] + 2))


def test_only_a_cache_may_have_spare_keys():
    assert lower(bias.BlockDiagonalPaddedKeysMask.from_seqlens([1, 1], 4, [2, 3]), 1, 2, 12, CPU).ragged_keys
    with pytest.raises(ValueError, match="covers 24 rows of key, but key has 32"):
        lower(bias.BlockDiagonalMask.from_seqlens([1, 1], [20, 4]), 1, 2, 32, CPU)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (torch.tensor([1, 2]), "int32 tensor, got torch.int64"),
        ([1, 2], "int32 tensor, got list"),
        (ints(1), "2 entries, got 1"),
        (ints(1, 0, 2, 0)[::2], "contiguous"),
        (ints([1, 2]), "1-D"),
    ],
)
def test_an_assigned_table_is_checked(table, message):
    mask = bias.BlockDiagonalPaddedKeysMask.from_seqlens([1, 1], 4, [2, 3])
    mask.k_seqinfo.seqlen = table
    with pytest.raises(ValueError, match=f"seqlen must .*{message}"):
        lower(mask, 1, 2, 8, CPU)


def test_a_mask_built_with_no_device_follows_the_inputs():
    mask = bias.BlockDiagonalPaddedKeysMask.from_seqlens([1, 1], 4, [2, 3])
    home = mask.k_seqinfo.seqlen
    spec = lower(mask, 1, 2, 8, META)
    assert {table.device for table in (spec.q_starts, spec.k_starts, spec.k_lengths)} == {META}
    assert mask.k_seqinfo.seqlen is home
    with pytest.raises(ValueError, match="on meta, but query is on cpu"):
        lower(mask.to(META), 1, 2, 8, CPU)


def test_cpu_inputs_do_not_read_another_device(monkeypatch):
    # A meta tensor stands in for a GPU's: any attempt to read it raises.
    monkeypatch.setattr("attn.bias._seqinfo._default_device", lambda: "meta")
    mask = bias.BlockDiagonalMask.from_seqlens([1, 2])
    assert mask.q_seqinfo.seqstart.is_meta
    assert lower(mask, 1, 3, 3, CPU).k_starts[1:].tolist() == [1, 3]


@pytest.mark.gpu
def test_on_a_gpu_nothing_synchronises_and_cpu_inputs_see_writes():
    mask = bias.BlockDiagonalPaddedKeysMask.from_seqlens([1, 1], 4, [2, 3])
    lengths = mask.k_seqinfo.seqlen
    assert lengths.is_cuda
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert lower(mask, 1, 2, 8, lengths.device).k_lengths is lengths
        assert lower(mask, 1, 2, 8, CPU).k_lengths.tolist() == [2, 3]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    lengths.add_(1)
    assert lower(mask, 1, 2, 8, CPU).k_lengths.tolist() == [3, 4]
    assert torch.equal(mask.materialize((2, 8), device="cuda").cpu(), mask.materialize((2, 8)))


class PerHead(bias.AttentionBias):
    def materialize(self, shape, dtype=torch.float32, device="cpu"):
        return torch.arange(shape[-3], dtype=dtype, device=device)[:, None, None].expand(shape)


def test_a_users_subclass_is_evaluated_in_the_querys_layout():
    query = torch.zeros(2, 3, 6, 5, 8, dtype=torch.float64)
    dense = lower(PerHead(), 2, 3, 4, CPU, query).bias
    assert (dense.shape, dense.dtype) == ((2, 6, 5, 3, 4), torch.float64)
    assert dense[0, 0, :, 0, 0].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(NotImplementedError, match="must define materialize"):
        lower(bias.AttentionBias(), 1, 1, 1, CPU)


@pytest.mark.parametrize(
    "cls", [bias.LowerTriangularMask, bias.BlockDiagonalCausalMask, bias.PagedBlockDiagonalPaddedKeysMask]
)
def test_overriding_materialize_overrides_the_rule(cls):
    class Lifted(cls):
        def materialize(self, shape, dtype=torch.float32, device="cpu"):
            return super().materialize(shape, dtype, device) + 1

    built = sample(cls)
    built.mask.__class__ = type("Unchanged", (cls,), {})
    assert lower(built.mask, *built.call).bias is None
    built.mask.__class__ = Lifted
    spec = lower(built.mask, *built.call)
    assert not (spec.banded or spec.packed or is_paged(built.mask))
    assert torch.equal(spec.bias, built.seen.float().log() + 1)
