"""What the conformance tests cannot see of the reference backend: its tiling, work and memory."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attn
from attn.backends.reference import passes, plan
from attn.core.prepared import CACHE
from tests.harness import Case, arguments, check, make_inputs
from tests.harness.catalogue import CAUSAL, EVERY_FEATURE, PACKED
from tests.harness.strategies import cases

BUDGETS = st.builds(plan.Budget, rows=st.integers(5, 12), keys=st.integers(5, 12), scores=st.sampled_from([1, 300]))


@given(
    cases(longest=20, dtypes=(torch.float64, torch.bfloat16)), BUDGETS, st.sampled_from([0, 9999]), st.integers(1, 4)
)
def test_any_tiling_gives_the_same_answer(case, budget, most_features, tiles_per_run):
    limits = mock.patch.multiple(passes, MOST_FEATURES=most_features, TILES_PER_RUN=tiles_per_run)
    with mock.patch.object(plan, "budget_for", return_value=budget), limits:
        check(case, "reference")


@pytest.mark.parametrize("cache", [None, "overlapping", "shared_pages"])
@pytest.mark.parametrize("bias", ["hqk", "k", "hq"])
def test_scattered_sequences_of_one_size_share_a_bundle(cache, bias):
    lengths = {"queries": (5, 3, 5, 5, 3), "keys": (9, 4, 9, 9, 4)}
    case = Case(**lengths, dtype=torch.float64, cache=cache, right=0, bias=bias, keep="qk", p=0.2, **EVERY_FEATURE)
    with mock.patch.object(plan, "Bundle", wraps=plan.Bundle) as bundle:
        check(case, "reference")
    assert bundle.call_count == 4  # two sizes in each pass


class Meter(TorchDispatchMode):
    """Counts the scores that are computed, and the bytes of the largest tensor."""

    scores = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket is torch.ops.aten.bmm and result.shape[-1] != THIN.head_dim:
            self.scores += result.numel()
        sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.largest = max([self.largest, *sizes])
        return result


def metered(case):
    """Inside the passes themselves, since a dispatch mode does not see into the library's operator."""
    meter = Meter()

    def under_meter(function):
        def metered_pass(*arguments):
            with meter:
                function(*arguments)

        return metered_pass

    case = case.but(gradients=("query",))
    own = {name: under_meter(getattr(passes, name)) for name in ("forward", "backward")}
    with mock.patch.dict(CACHE, clear=True), mock.patch.multiple(passes, **own):
        out = attn.memory_efficient_attention(**arguments(case, make_inputs(case, "cpu"))[1], op="reference")
        out.backward(torch.ones_like(out))
    return meter


THIN = CAUSAL.but(queries=4096, heads=1, head_dim=8, dtype=torch.float32, gradients=())


@pytest.mark.parametrize(
    ("case", "share"),
    [(THIN, 0.55), (THIN.but(left=100), 0.1), (THIN.but(queries=(512,) * 8), 0.1)],
    ids=["causal", "window", "packed"],
)
def test_masked_blocks_are_skipped(case, share):
    products = 3  # scores in both passes, and dP
    assert 0 < metered(case).scores < share * products * 4096**2


def test_no_tensor_grows_with_the_square_of_the_length():
    assert metered(THIN).largest <= 2 * metered(THIN.but(queries=2048)).largest


def test_shared_keys_are_not_expanded():
    case = THIN.but(queries=1, keys=4096, heads=16, kv_heads=1, head_dim=64, right=None)
    assert metered(case).largest <= 4096 * 64 * 4


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8", "int4", "paged"])
def test_the_forward_pass_holds_no_copy_of_the_keys(kind, queries):
    count = 1 << 17
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
    query, key, mask = torch.randn(1, queries, 1, 32, dtype=dtype), torch.randn(1, count, 1, 32, dtype=dtype), None
    if kind.startswith("int"):
        key = attn.QuantizedKV.quantize(key, kind)
    if kind == "paged":
        lengths, pages = torch.tensor([count]).int(), torch.randperm(count // 16).int()[None]
        mask = attn.bias.SequenceMask(key_lengths=lengths, block_tables=pages, page_size=16)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        attn.memory_efficient_attention(query, key, key, mask, op="reference")
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    assert torch.tensor(changes)[:, 1].cumsum(0).max() < count * 32  # a byte for each feature of K


@pytest.mark.parametrize("queries", [1, 8])
def test_a_sum_over_two_million_keys_does_not_drift(queries):
    """Equal terms round the same way at every step, which is the worst case."""
    query, value = torch.zeros(1, queries, 1, 8), torch.full((1, 1, 1, 8), 0.1).expand(1, 1 << 21, 1, 8)
    out = attn.memory_efficient_attention(query, value, value, op="reference")
    torch.testing.assert_close(out, value[:, :queries], rtol=5e-5, atol=0)


@pytest.mark.gpu
def test_graph_capture_of_a_mask_with_tables_is_refused():
    _, keywords = arguments(PACKED.but(gradients=()), make_inputs(PACKED))
    capturing = mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True)
    with capturing, pytest.raises(RuntimeError, match="CUDA graph"):
        attn.memory_efficient_attention(**keywords, op="reference")


def test_even_slices_cover_everything_once():
    for count in range(1, 20):
        for step in range(21):
            pieces = [range(count)[piece] for piece in plan._slices(count, step)]
            assert [index for piece in pieces for index in piece] == list(range(count))
            assert max(map(len, pieces)) <= min(max(step, 1), min(map(len, pieces)) + 1)
