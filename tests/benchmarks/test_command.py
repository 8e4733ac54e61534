import json

import pytest
import torch

import attn
from benchmarks import lines, peers, runner, table
from benchmarks.__main__ import main
from benchmarks.candidate import Candidate
from benchmarks.first_call import FirstCallLine
from benchmarks.memory import MemoryLine
from benchmarks.records import Figure, Options, Row
from benchmarks.results import Results
from benchmarks.speed import RateLine
from benchmarks.workload import Workload

TINY = Workload(1, 40, heads=2, head_dim=16, causal=True, dtype=torch.float32, device="cpu")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command on tiny lines, and returns its status and what it saved."""
    rates = [RateLine(name, TINY, peers=["sdpa"]) for name in ("first", "second")]
    others = [MemoryLine("memory", TINY, peers=["sdpa"])]
    monkeypatch.setattr(lines, "GROUPS", {"rates": rates, "others": others})
    path = tmp_path / "run.json"
    return lambda *argv: (main([*argv, "--seconds", "0.01", "--out", str(path)]), Results.load(path))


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


def test_a_faulting_kernel_restarts_the_run_after_its_line(bench, monkeypatch, tmp_path):
    def fault():
        raise RuntimeError("an illegal memory access was encountered")

    def execv(program, argv):
        monkeypatch.setattr(runner, "synchronize", lambda: None)
        raise SystemExit(main(argv[3:]))

    monkeypatch.setattr(runner, "synchronize", fault)
    monkeypatch.setattr("os.execv", execv)
    with pytest.raises(SystemExit):
        bench("rates", "--passes", "forward")
    saved = json.loads((tmp_path / "run.json").read_text())
    assert saved["restarts"] == 1 and [row["line"] for row in saved["rows"]] == ["first", "second"]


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
    assert [row.metric for row in rows] == ["empty cache"] * 2 + ["disk cache"] * 2
    assert all(row.ours.value > 0 for row in rows)


def test_ratios_favour_us_above_one_whatever_the_unit():
    def row(unit, ours, **theirs):
        return Row("line", "forward", unit, "auto", Figure(ours), {name: Figure(x) for name, x in theirs.items()})

    assert row("us", 10, sdpa=20).ratios() == {"sdpa": 2}
    rows = [row("TFLOP/s", 400, cudnn=100, fa3=200), row("TFLOP/s", 100, cudnn=100, fa3=None)]
    mean = next(line for line in table.render(Results({}, rows=rows)).splitlines() if "geometric mean" in line)
    assert [cell.strip() for cell in mean.split("|")[4:7]] == ["2.000x", "2.000x (1 of 2)", "1.414x"]


def test_lines_are_chosen_by_group_or_pattern():
    assert len(lines.select(["grid"])) == 18
    assert [line.name for _, line in lines.select(["d64-4k*", "d64-4k"])] == ["d64-4k", "d64-4k-causal"]
    assert len(lines.select(["all"])) == sum(map(len, lines.GROUPS.values()))
