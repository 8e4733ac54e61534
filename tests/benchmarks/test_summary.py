from pathlib import Path

import pytest

from benchmarks import summary
from benchmarks.records import Figure, Row
from benchmarks.results import Results

DOCS = Path(__file__).parents[2] / "docs"


def row(group, line, metric, unit, ours, **theirs):
    figures = {name: x if isinstance(x, Figure) else Figure(x) for name, x in {"ours": ours, **theirs}.items()}
    return Row(line, metric, unit, "auto", figures.pop("ours"), figures, group)


ROWS = [
    row("grid", "a", "forward", "TFLOP/s", 400, cudnn=100, fa3=200),
    row("grid", "a", "backward", "TFLOP/s", 100, fa4=200, fa3=Figure(refusal="not installed: no file")),
    row("serve", "b", "beside peers", "us", 10, fa3=80, bf16=1),
    row("serve", "c", "beside peers", "us", Figure(failure="WrongResult"), fa3=80),
    row("quantized", "d", "quantized", "us", 10, bf16=20),
    row("error", "e", "RMS error", "%", 1, fa3=9),
    row("cpu", "f", "forward", "TFLOP/s", 1, sdpa=10),
]


def test_the_tables_count_each_timed_line_against_its_best_peer(tmp_path, capsys):
    Results({"gpu": "a card"}, rows=ROWS).save(path := tmp_path / "run.json")
    summary.main([str(path), "--picture", str(tmp_path / "ratios.png")])
    printed = capsys.readouterr().out.splitlines()
    for expected in (
        "| Training, forward | 1 | 2.00 | 2.00 | 0 |",
        "| Training, backward | 1 | 0.50 | 0.50 | 1 |",
        "| Serving | 1 | 8.00 | 8.00 | 0 |",
        "| All | 3 | 2.00 | 0.50 | 1 |",
        "| `a backward` | 0.50 | FA4 |",
        "| `a` | 2.00 FA3 | **0.50** FA4 |",
        "| `f` | **0.10** SDPA | |",
        "- attn failed on `c`.",
        "- These peers were not installed, so the ratios may flatter attn: `fa3`.",
    ):
        assert expected in printed
    assert (tmp_path / "ratios.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_without_ratios_is_named(tmp_path, capsys):
    Results({}, rows=ROWS[3:6]).save(path := tmp_path / "run.json")
    with pytest.raises(SystemExit):
        summary.main([str(path)])
    assert "has a figure for both" in capsys.readouterr().err


def test_the_manual_shows_the_tables_of_its_result_file():
    _, kinds, *others = summary.render(Results.load(DOCS / "performance.json")).split("\n\n")
    page, readme = (path.read_text(encoding="utf-8") for path in (DOCS / "performance.md", DOCS.parent / "README.md"))
    assert len(others) == 2 and kinds in readme
    assert [table for table in (kinds, *others) if table not in page] == []
