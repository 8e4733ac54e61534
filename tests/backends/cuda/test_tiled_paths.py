"""Paths of every card's `cuda_tiled` that the small conformance cases do not reach, at sizes that suit the emulator."""

import pytest
import torch

from attn import ops
from attn.backends.cuda import forward, launch, turns
from attn.backends.cuda.sm80.tiles import CAPABILITIES
from attn.core.target import multiprocessors_of
from tests.api.plain import deterministic
from tests.harness import DEVICE, Case, check, make_inputs
from tests.harness.case import TARGET
from tests.harness.catalogue import SMALL

pytestmark = pytest.mark.target(*(f"sm_{each}" for each in (*CAPABILITIES, 90)))

DENSE = Case(queries=270, keys=328, heads=2, head_dim=128)
CAUSAL = DENSE.but(right=0)
PACKED = Case(queries=(140, 0, 1, 65), keys=(140, 7, 200, 0), heads=2, right=0)
PAGED = Case(queries=(140, 1, 30), keys=(300, 257, 30), kv_heads=1, head_dim=128, cache="paged", right=0, gradients=())
DECODING = PAGED.but(queries=(1, 3, 0, 16), keys=(300, 257, 9, 40), heads=8, kv_heads=2)
NO_BACKWARD_PASS = {"gradients": ()} if TARGET.capability == 75 else {}
CASES = {
    **{f"head_dim_{dim}": PACKED.but(head_dim=dim) for dim in (8, 40, 96, 136, 192)},
    "head_dim_256": CAUSAL.but(head_dim=256, heads=1, **NO_BACKWARD_PASS),
    "narrow_values": CAUSAL.but(head_dim=192, value_dim=24, heads=1),
    "wide_values": CAUSAL.but(head_dim=32, value_dim=256, heads=1),
    "everything": CAUSAL.but(softcap=4.0, alibi=True, sinks=True, p=0.2, bias="qk", left=150, lse_gradient=True),
    "bias_gradient": DENSE.but(bias="qk"),
    "listed_blocks": DENSE.but(blocks="qk"),
    "pages_of_one": PAGED.but(page_size=1),
    "pages_behind_a_window": PAGED.but(page_size=7, left=100),
    "decoding_heads_in_one_tile": DECODING,
    "decoding_with_a_bias": DECODING.but(bias="hqk", heads=6),
    "heads_summed_in_registers": CAUSAL.but(heads=4, kv_heads=2, head_dim=64),
    "bfloat16_bias_beside_float16": DENSE.but(dtype=torch.float16, bias="qk", bias_dtype=torch.bfloat16),
    "float32_output": CAUSAL.but(output_dtype=torch.float32, gradients=()),
}
CASES["everything"] = CASES["everything"].but(gradients=("query", "key", "value", "sinks"))
SPLIT = {
    "keys": PAGED.but(queries=(20,), keys=(4500,), heads=1, head_dim=64, sinks=True),
    "queries": Case(queries=4200, keys=40, heads=1),
}
ORDERED = {
    "shared_keys": CAUSAL.but(heads=3, kv_heads=1),
    "packed": PACKED,
    "split_queries": SPLIT["queries"],
    "window": CAUSAL.but(queries=700, keys=650, left=100, heads=1),
    "long_with_empty_rows": CAUSAL.but(queries=1200, keys=1100, heads=1, batch=1, head_dim=72),
    "long_packed": PACKED.but(keys=(640, 7, 200, 0), right=None),
    "odd_rows": PACKED.but(queries=(33, 141, 7), keys=(200, 300, 130), head_dim=96, right=None),
    "clustered": DENSE.but(queries=71, keys=300, heads=1, head_dim=192),
    "long_clustered": DENSE.but(queries=70, keys=1100, heads=1, head_dim=256),
}


@pytest.fixture
def launched(monkeypatch):
    found, persistent = [], launch.launch_persistent

    def noting(variant, *rest):
        found.append(variant)
        persistent(variant, *rest)

    monkeypatch.setattr(launch, "launch_persistent", noting)
    return found


@pytest.mark.parametrize("name", CASES)
def test_case_with_several_tiles_for_each_block(name):
    with ops.sparing_sms(multiprocessors_of(DEVICE) - 2):
        check(CASES[name], "cuda_tiled")


@pytest.mark.parametrize("name", SPLIT)
def test_splits(name, launched, monkeypatch):
    monkeypatch.setattr(launch, "multiprocessors_of", lambda device: 8)
    check(SPLIT[name], "cuda_tiled")
    assert launched[-1].splits


def test_heads_summed_in_memory(launched, monkeypatch):
    monkeypatch.setattr(launch, "multiprocessors_of", lambda device: 8)
    check(CAUSAL.but(heads=3, kv_heads=1, head_dim=64), "cuda_tiled")
    assert launched[-1].shared_keys


@pytest.mark.target("sm_90")
@pytest.mark.parametrize("name", ORDERED)
def test_ordered_sums(name, launched, monkeypatch):
    monkeypatch.setattr(launch, "multiprocessors_of", lambda device: 8)
    with deterministic():
        check(ORDERED[name], "cuda_tiled")
    assert (launched[-1].ordered, launched[-1].rounds) == (True, not name.startswith("long"))


@pytest.mark.target("sm_90")
@pytest.mark.parametrize("case", [CASES["bias_gradient"], SMALL["overlapping_keys"].but(keys=(300, 5, 170))], ids=repr)
def test_sums_ordered_for_speed_beside_unordered_ones(case, launched, monkeypatch):
    monkeypatch.setattr(turns, "_BYTES_FOR_A_TURN", 0)
    check(case, "cuda_tiled")
    assert launched[-1].ordered


@pytest.mark.target("sm_90")
@pytest.mark.parametrize("case", [DENSE.but(head_dim=32, bias="hqk"), CAUSAL.but(head_dim=64), DENSE], ids=repr)
def test_few_keys_take_a_short_block(case, launched, monkeypatch):
    monkeypatch.setattr(forward, "_MANY_HEADS", 1)
    check(case.but(queries=49, keys=49), "cuda_tiled")
    assert launched[0].block_keys == 64


@pytest.mark.parametrize("rise", [4.0, 12.0, 150.0])
@pytest.mark.parametrize(
    ("case", "block"),
    [
        pytest.param(DENSE.but(queries=40, heads=1, dtype=torch.float16), 64, id="small"),
        *[
            pytest.param(DENSE.but(queries=700, keys=904, batch=1, dtype=dtype), 128, marks=pytest.mark.hopper, id=name)
            for name, dtype in (("large_bfloat16", torch.bfloat16), ("large_float16", torch.float16))
        ],
    ],
)
def test_a_maximum_that_keeps_rising(case, block, rise):
    """Blocks run from the last keys to the first, and here each outgrows the one before."""
    inputs = make_inputs(case)
    inputs.query[..., 0] = case.head_dim**0.5
    inputs.key[..., 0] = torch.arange(case.keys, 0, -1, device=DEVICE)[:, None] // block * rise
    check(case, "cuda_tiled", inputs)


@pytest.mark.parametrize(("queries", "keys"), [(3, 70_000), (70_000, 3)])
def test_long_sums_leave_the_accumulator(queries, keys, launched, monkeypatch):
    monkeypatch.setattr(launch, "multiprocessors_of", lambda device: 1)
    check(Case(queries=queries, keys=keys, heads=1, head_dim=16, dtype=torch.float16), "cuda_tiled")
    assert launched[0].long_sums if keys > queries else launched[-1].shared_keys
