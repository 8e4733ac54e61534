import functools

import pytest

from benchmarks import switch
from benchmarks.records import Options

pytest.importorskip("diffusers")


@pytest.mark.parametrize("trains", [False, True])
def test_a_line_times_a_model_on_both_sides_of_the_switch(trains):
    line = switch.SwitchLine("tiny", functools.partial(switch.flux, side=3, words=4, heads=1), trains, "cpu")
    [row] = line.measure(Options(seconds=0))
    assert row.ours.kernel == "reference" and row.ratios()["sdpa"] > 0
