import pytest
import torch

import attn
from benchmarks.candidate import bias_from, ours
from benchmarks.check import Oracle, WrongResult
from benchmarks.records import Options
from benchmarks.speed import RateLine
from benchmarks.workload import Workload, make_inputs

SMALL = Workload(2, 70, heads=2, head_dim=16, device="cpu")
WORKLOADS = {
    "dense": SMALL,
    "float32": SMALL._replace(causal=True, dtype=torch.float32),
    "window": SMALL._replace(causal=True, window=9),
    "packed": SMALL._replace(batch=1, causal=True, packed=(30, 1, 39)),
    "packed, not causal": SMALL._replace(batch=1, packed=(30, 1, 39)),
    "bias": SMALL._replace(scores="bias"),
    "dropout": SMALL._replace(causal=True, dropout=0.25),
    "one query": SMALL._replace(queries=1),
}
each_workload = pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)


@each_workload
def test_right_results_pass_and_are_timed(workload, monkeypatch):
    monkeypatch.setattr("benchmarks.check.ROWS_AT_ONCE", 32)
    rows = list(RateLine("line", workload, peers=["sdpa"]).measure(Options(seconds=0.01)))
    assert [row.metric for row in rows] == ["forward", "backward"]
    for row in rows:
        assert (row.ours.failure, row.peers["sdpa"].failure) == ("", "")
        assert row.ours.value > 0 and row.ours.kernel == "reference" and row.ours.errors


@each_workload
def test_flops_count_the_visible_pairs(workload):
    mask = bias_from(attn.bias, make_inputs(workload._replace(scores="")))
    shape = (workload.rows, workload.length)
    pairs = int((torch.zeros(shape) if mask is None else mask.materialize(shape)).isfinite().sum())
    assert workload.flops("forward") == 4 * workload.batch * pairs * 2 * 16
    assert workload.flops("backward") == 2.5 * workload.flops("forward")


@pytest.mark.parametrize(("pass_name", "name"), [("forward", "out"), *(("backward", x) for x in ("dq", "dk", "dv"))])
@pytest.mark.parametrize(
    "spoil",
    [lambda x: x.mul_(1.05), lambda x: x[:, 40].zero_(), lambda x: x[0, 0, 0].fill_(torch.nan)],
    ids=["scaled", "one row lost", "nan"],
)
def test_wrong_results_are_caught(pass_name, name, spoil):
    inputs = make_inputs(SMALL)
    candidate = ours("auto", inputs, pass_name)
    results = candidate.step(inputs, pass_name)()
    spoil(results[name])
    with pytest.raises(WrongResult, match=name):
        Oracle(inputs).check(results, slack=2)


def test_dropout_that_drops_nothing_is_caught():
    inputs = make_inputs(WORKLOADS["dropout"])
    without = ours("auto", inputs._replace(workload=inputs.workload._replace(dropout=0.0)), "forward")
    with pytest.raises(WrongResult, match=r"dropped 0\.0000"):
        Oracle(inputs, dropout_of=without)
