import json
import os

import pytest
import torch

import attn
from benchmarks import attempts, lines, peers, runner, table
from benchmarks.__main__ import main
from benchmarks.candidate import Candidate
from benchmarks.first_call import FirstCallLine
from benchmarks.memory import MemoryLine
from benchmarks.records import Figure, Options, Row
from benchmarks.results import Results
from benchmarks.speed import RateLine
from benchmarks.workload import Workload
from tests.benchmarks.crashing import CrashingLine

TINY = Workload(1, 40, heads=2, head_dim=16, causal=True, dtype=torch.float32, device="cpu")


class ThisProcess(runner.Worker):
    def call(self, function, *arguments):
        try:
            return function(*arguments)
        except attempts.ContextLost:
            raise runner.Crash(attempts.under_way.value.decode()) from None


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command on tiny lines, and returns its status and what it saved."""
    rates = [RateLine(name, TINY, peers=["sdpa"]) for name in ("first", "second")]
    others = [MemoryLine("memory", TINY, peers=["sdpa"])]
    monkeypatch.setattr(lines, "GROUPS", {"rates": rates, "others": others})
    monkeypatch.setattr(runner, "Worker", ThisProcess)
    path = tmp_path / "run.json"
    return lambda *argv: (main([*argv, "--seconds", "0.01", "--jobs", "1", "--out", str(path)]), Results.load(path))


def test_a_run_writes_json_a_table_and_a_plot(bench, tmp_path):
    status, results = bench("all")
    assert status == 0
    assert results.machine["torch"] == torch.__version__
    assert len(results.rows) == 2 * 2 + 3
    assert all(row.ours.kernel == "reference" and row.ratios()["sdpa"] > 0 for row in results.rows)
    assert "geometric mean" in (tmp_path / "run.md").read_text()
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_can_be_resumed_and_redrawn(bench, tmp_path):
    _, before = bench("first", "--passes", "forward")
    _, after = bench("rates", "--passes", "forward", "--resume")
    assert after.rows[0] == before.rows[0] and [row.line for row in after.rows] == ["first", "second"]
    written = (tmp_path / "run.md").read_text()
    (tmp_path / "run.md").unlink()
    assert main(["--redraw", str(tmp_path / "run.json")]) == 0
    assert (tmp_path / "run.md").read_text() == written


def test_peers_that_refuse_fail_or_are_wrong_are_recorded(bench, monkeypatch):
    monkeypatch.setitem(peers.PEERS, "flex", lambda *_: 1 / 0)
    monkeypatch.setitem(peers.PEERS, "fa3", lambda *_: Candidate(lambda query, key, value: value))
    status, results = bench("first", "--passes", "forward", "--peers", "all")
    (row,) = results.rows
    assert status == 0 and list(row.ratios()) == ["sdpa"]
    assert "ZeroDivisionError" in row.peers["flex"].failure
    assert "WrongResult" in row.peers["fa3"].failure
    assert "GPU" in row.peers["cudnn"].refusal and "GPU" in row.peers["xformers"].refusal


def test_our_wrong_result_gets_no_figure_and_the_run_goes_on(bench, monkeypatch):
    monkeypatch.setattr(attn, "memory_efficient_attention", lambda query, key, value, **_: value)
    status, results = bench("rates", "--passes", "forward")
    assert status == 1 and len(results.rows) == 2
    assert all(row.ours.value is None and row.peers["sdpa"].value for row in results.rows)


def test_each_forced_backend_gets_a_row(bench):
    status, results = bench("first", "--passes", "backward", "--backends", "reference+reference,cuda_tiled")
    pair, unfit = results.rows
    assert status == 0 and pair.ours.kernel == "reference"
    assert unfit.ours.value is None and "cuda_tiled" in unfit.ours.refusal


def test_a_peer_that_faults_costs_only_its_own_figure(bench, monkeypatch):
    faults = []

    def synchronize():
        if faults:
            raise RuntimeError(faults.pop())

    monkeypatch.setattr(attempts, "synchronize", synchronize)
    monkeypatch.setitem(peers.PEERS, "fa3", lambda *_: faults.append("an illegal memory access"))
    status, results = bench("rates", "--peers", "fa3,sdpa")
    assert status == 0 and results.restarts == len(results.rows) == 4
    assert all(list(row.ratios()) == ["sdpa"] and "faulted" in row.peers["fa3"].failure for row in results.rows)


def test_a_line_is_timed_where_it_was_compiled_and_without_what_crashed_there(tmp_path):
    results = Results({})
    runner.run([("group", CrashingLine())], Options(seconds=0), results, tmp_path / "run.json", jobs=2, timeout=100)
    (row,) = Results.load(tmp_path / "run.json").rows
    assert results.restarts == 1 and list(row.ratios()) == ["fa4"] and row.ours.kernel != str(os.getpid())
    assert "ended its process" in row.peers["fa3"].failure


def test_the_target_is_recorded_and_a_run_does_not_resume_under_another(bench, monkeypatch, capsys):
    monkeypatch.setenv("ATTN_TARGET", "sm_86")
    assert bench("first", "--passes", "forward")[1].machine["ATTN_TARGET"] == "sm_86"
    monkeypatch.delenv("ATTN_TARGET")
    with pytest.raises(SystemExit):
        bench("rates", "--resume")
    assert "was measured with ATTN_TARGET sm_86" in capsys.readouterr().err


@pytest.mark.parametrize(
    "argv", [["third"], ["--peers", "fa9"], ["--passes", "none"], ["--timeout", "-1"], ["--redraw", "absent.json"]]
)
def test_bad_arguments_are_named(bench, capsys, argv):
    with pytest.raises(SystemExit):
        bench(*argv)
    assert argv[-1] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda saved: saved["rows"][1]["ours"].update(value="1.5"), "row 2: value cannot be '1.5'"),
        (lambda saved: saved["rows"][0]["peers"]["sdpa"].update(errors={"out": "0"}), "row 1: errors cannot be"),
        (lambda saved: saved["rows"][1].pop("unit"), "row 2: "),
        (lambda saved: saved.update(seconds={"first": "3"}), "seconds cannot be"),
    ],
)
def test_a_damaged_file_is_not_redrawn(tmp_path, capsys, damage, words):
    path, row = tmp_path / "run.json", Row("first", "forward", "TFLOP/s", "auto", Figure(2), {"sdpa": Figure(1.0)})
    Results({}, rows=[row, row]).save(path)
    damage(saved := json.loads(path.read_text()))
    path.write_text(json.dumps(saved))
    with pytest.raises(SystemExit):
        main(["--redraw", str(path)])
    assert words in capsys.readouterr().err


def test_first_calls_are_timed_in_new_processes():
    rows = list(FirstCallLine("start", TINY).measure(Options(passes=["forward"])))
    assert [row.metric for row in rows] == ["empty cache"] * 3 + ["disk cache"] * 3
    assert rows[2].line == "new score function, forward"
    assert all(row.ours.value > 0 for row in rows)


def test_ratios_favour_us_above_one_whatever_the_unit():
    def row(unit, ours, **theirs):
        return Row("line", "forward", unit, "auto", Figure(ours), {name: Figure(x) for name, x in theirs.items()})

    assert row("us", 10, sdpa=20).ratios() == {"sdpa": 2}
    rows = [row("TFLOP/s", 400, cudnn=100, fa3=200), row("TFLOP/s", 100, cudnn=100, fa3=None)]
    mean = next(line for line in table.render(Results({}, rows=rows)).splitlines() if "geometric mean" in line)
    assert [cell.strip() for cell in mean.split("|")[4:7]] == ["2.000x", "2.000x (1 of 2)", "1.414x"]
