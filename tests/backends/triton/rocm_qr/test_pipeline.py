"""Results with the tiles that AMD GPUs get, on whatever runs the tests. The conformance suite uses this machine's."""

import pytest

from attn.core.target import target_named
from tests.harness import GPU, Case, check

pytest.importorskip("triton")

from attn.backends.triton.common.launch import Tiles
from attn.backends.triton.rocm_qr import plan as qr_plan
from attn.backends.triton.rocm_qr.tables import tiles_for
from attn.backends.triton.tiled import plan as tiled_plan
from attn.backends.triton.tiled.amd_tables import amd_tiles_for

LENGTH = 1100 if GPU else 70
CAUSAL = Case(queries=LENGTH, heads=8 if GPU else 1, right=0, top_left=True)
PACKED = Case(queries=(LENGTH, 0, 19), keys=(LENGTH + 30, 5, 7), heads=2, kv_heads=1, right=0)
SCORED = PACKED.but(left=LENGTH // 2, bias="hqk", alibi=True, softcap=3.0, sinks=True)


def borrow_tiles(monkeypatch, arch):
    """Launch options stay behind, since only AMD's compiler knows them."""
    amd = target_named(arch)

    def for_qr(target, width, plain):
        return tiles_for(amd, width, plain)._replace(options=())

    def for_tiled(kernel, target, itemsize, width, dense_bytes):
        return amd_tiles_for(kernel, amd, itemsize, width, not dense_bytes)._replace(options=())

    monkeypatch.setattr(qr_plan, "tiles_for", for_qr)
    monkeypatch.setattr(tiled_plan, "tiles_for", for_tiled)


FORWARD = {
    "gfx942-80": CAUSAL.but(head_dim=80),
    "gfx942-packed": PACKED.but(head_dim=128),
    "gfx942-192-128": CAUSAL.but(head_dim=192, value_dim=128),
    "gfx942-512": CAUSAL.but(head_dim=512),
    "gfx950-330-300-bias": CAUSAL.but(head_dim=330, value_dim=300, bias="qk"),
    "gfx1100-scored": SCORED.but(head_dim=128),
    "gfx1201-96-264": CAUSAL.but(head_dim=96, value_dim=264),
}
SHORT = CAUSAL.but(queries=LENGTH // 4)
TRAINING = {
    "gfx942-128": CAUSAL.but(head_dim=128),
    "gfx942-264-bias": SHORT.but(head_dim=264, value_dim=72, bias="qk"),
    "gfx1100-96": SHORT.but(head_dim=96),
}


@pytest.mark.parametrize("name", FORWARD)
def test_forward_on_amd_tiles(monkeypatch, name):
    borrow_tiles(monkeypatch, name.split("-")[0])
    check(FORWARD[name].but(gradients=()), "rocm_qr")


@pytest.mark.parametrize("name", TRAINING)
def test_training_on_amd_tiles(monkeypatch, name):
    borrow_tiles(monkeypatch, name.split("-")[0])
    check(TRAINING[name], ("rocm_qr", "triton_tiled"))


@pytest.mark.parametrize(
    "band",
    [{"left": 40, "right": 21}, {"left": 40}, {"left": 3, "right": 0}, {"right": 0, "offset": -60}],
    ids=["edges_on_both_sides", "edge_before_the_inner_tiles", "no_inner_tile", "some_tiles_see_nothing"],
)
def test_the_prefetched_tile_is_the_next_one_visited(monkeypatch, band):
    monkeypatch.setattr(qr_plan, "tiles_for", lambda *key: Tiles(16, 16, 4, 1))
    check(Case(queries=40, keys=90, heads=1, head_dim=96, gradients=(), **band), "rocm_qr")


def test_slices_cover_every_head_dim_with_little_to_spare():
    for dims in range(1, 513):
        count, width = qr_plan.slicing(dims)
        assert width in (16, 32, 64, 128)
        assert dims <= count * width < max(1.5 * dims if dims > 64 else 2 * dims, 17)
