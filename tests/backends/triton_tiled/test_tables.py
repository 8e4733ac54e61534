import pytest
import torch

from attn.core.target import Target, target_named

pytest.importorskip("triton")

from attn.backends.triton_parts.launch import dot_precision
from attn.backends.triton_tiled import MAX_HEAD_DIM, tables


@pytest.mark.parametrize("table", [tables.SMALL, *tables.TABLES.values()])
def test_every_head_dim_has_tiles_that_see_whole_rows(table):
    assert {(2, MAX_HEAD_DIM), (4, MAX_HEAD_DIM)} <= table.keys()
    for (_, width), entry in table.items():
        for tiles in (entry.dq, entry.dkv):
            assert tiles.block_out >= width or tiles.block_sum, "a slice of a row cannot give its scores"


def test_a_target_without_a_table_falls_back_on_its_platform_and_then_on_small_tiles():
    def output_tiles(target):
        return tables.tiles_for("output", target, 2, 128, 0)

    assert output_tiles(target_named("sm_90")) == tables.HOPPER[2, 128].output
    assert output_tiles(target_named("sm_130")) == tables.NVIDIA[2, 128].output
    assert output_tiles(Target("cpu")) == tables.SMALL[2, 128].output


@pytest.mark.parametrize(("setting", "on_nvidia"), [("highest", "tf32x3"), ("high", "tf32")])
def test_float32_loses_precision_only_if_torch_allows_it(setting, on_nvidia):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(setting)
    try:
        assert dot_precision(torch.float32, target_named("sm_80")) == on_nvidia
        assert dot_precision(torch.float32, target_named("gfx942")) == "ieee"
    finally:
        torch.set_float32_matmul_precision(before)
