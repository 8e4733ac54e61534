import pytest
import torch

from attn.core.target import Target, target_named

pytest.importorskip("triton")

from attn.backends.triton.tiled import MAX_HEAD_DIM, amd_tables, plan, tables


@pytest.mark.parametrize("table", [tables.SMALL, *tables.TABLES.values(), *sum(amd_tables.TABLES.values(), ())])
def test_every_head_dim_has_tiles_that_see_whole_rows(table):
    assert {(2, MAX_HEAD_DIM), (4, MAX_HEAD_DIM)} <= table.keys()
    for (_, width), entry in table.items():
        for kernel, tiles in entry._asdict().items():
            planned = plan._plan(kernel, tiles, width, width, "ieee", False)
            assert planned.block_sum.value or planned.block_qk.value >= width


@pytest.mark.parametrize("kernel", ["dq", "dkv", "dbias"])
@pytest.mark.parametrize(("head_dim", "value_dim"), [(512, 64), (64, 257)])
def test_tiles_that_would_score_a_slice_of_a_row_are_refused(kernel, head_dim, value_dim):
    with pytest.raises(ValueError, match="block_sum"):
        plan._plan(kernel, tables.Tiles(32, 64, 8, 2, 256), head_dim, value_dim, "ieee", False)


def test_a_target_without_a_table_falls_back_on_its_platform_and_then_on_small_tiles():
    def output_tiles(target):
        return tables.tiles_for("output", target, 2, 128, 0)

    assert output_tiles(target_named("sm_90")) == tables.HOPPER[2, 128].output
    assert output_tiles(target_named("sm_130")) == tables.NVIDIA[2, 128].output
    assert output_tiles(Target("cpu")) == tables.SMALL[2, 128].output


@pytest.mark.parametrize(
    ("setting", "on_nvidia", "narrow_on_hopper"), [("highest", "tf32x3", "bf16x6"), ("high", "tf32", "tf32")]
)
def test_float32_loses_precision_only_if_torch_allows_it(setting, on_nvidia, narrow_on_hopper):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(setting)
    try:
        assert tables.precision_for(torch.float32, target_named("sm_80"), 64) == on_nvidia
        assert tables.precision_for(torch.float32, target_named("sm_90"), 64) == narrow_on_hopper
        assert tables.precision_for(torch.float32, target_named("sm_90"), 128) == on_nvidia
        assert tables.precision_for(torch.float32, target_named("gfx942"), 64) == "ieee"
    finally:
        torch.set_float32_matmul_precision(before)
