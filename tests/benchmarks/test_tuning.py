from pathlib import Path

import pytest
import torch

from attn.backends.cuda.sm80 import forward_tiles as sm80_tiles
from attn.backends.cuda.variants import Features
from attn.core.target import Target
from benchmarks import decode, lines, tuning
from benchmarks.attempts import Refused
from benchmarks.caches import Batch
from benchmarks.records import Options
from benchmarks.speed import RateLine
from benchmarks.workload import Workload

GOOD = "d128-1k forward cuda_tiled | overlap=False | stages=3 block_keys=96\n\n"


def test_a_plan_gives_a_trial_for_each_line():
    (trial,) = tuning.read_plan(GOOD)
    assert list(trial.settings.values()) == [{}, {"overlap": False}, {"stages": 3, "block_keys": 96}]


def test_on_other_cards_a_setting_picks_among_the_variants_that_fit(monkeypatch):
    monkeypatch.setattr("benchmarks.hardware.card", lambda device: Target("cuda", "sm_86"))
    (trial,) = tuning.read_plan("older-d128 forward cuda_tiled")
    given = Features(), 86, sm80_tiles.MmaOutline(torch.bfloat16)
    with trial.patched({"strips": 1}):
        assert sm80_tiles.choose(*given).strips == 1
    with trial.patched({"strips": 3}), pytest.raises(Refused, match="room for no variant"):
        sm80_tiles.choose(*given)
    assert sm80_tiles.choose(*given).strips == 2


def test_the_plan_for_older_cards_is_read():
    trials = list(tuning.read_plan(Path(tuning.__file__).with_name("older-cards.plan").read_text()))
    assert {trial.backend for trial in trials} == set(tuning.BACKENDS)
    assert len({trial.name for trial in trials}) == len(trials)


@pytest.mark.parametrize(
    ("backend", "setting"), [("triton_tiled", "output=16,16,4,1"), ("split_k", "most_keys=16 stages=2")]
)
def test_a_setting_reaches_tritons_launch(backend, setting, monkeypatch):
    pytest.importorskip("triton")
    from attn.backends.triton.decode import plan as decoding
    from attn.backends.triton.tiled import plan as tiled

    device = "cuda" if torch.cuda.is_available() else "cpu"
    line = RateLine("line", Workload(1, 20, 1, 16, dtype=torch.float16, device=device))
    if backend == "split_k":
        line = decode.DecodeLine("line", Batch((40,), heads=1, kv_heads=1, head_dim=16), device=device)
    monkeypatch.setattr(lines, "GROUPS", {"group": [line]})
    monkeypatch.setattr(decode, "ROTATED_BYTES", 0)
    monkeypatch.setattr(decode, "LEAST_CALLS", 1)
    monkeypatch.setattr("benchmarks.speed.MOST_COPIES", 2)
    monkeypatch.setattr("benchmarks.meters.MIN_ROUNDS", 1)
    monkeypatch.setattr("benchmarks.hardware.runnable", lambda *_: torch.float16)  # the interpreter has no bfloat16
    keys, real_tiles, real_cut = [], decoding.Tiles, tiled.no_larger_than
    monkeypatch.setattr(decoding, "Tiles", lambda *x, **options: keys.append(x[1]) or real_tiles(*x, **options))
    monkeypatch.setattr(tiled, "no_larger_than", lambda tiles, *x: keys.append(tiles.block_n) or real_cut(tiles, *x))

    (trial,) = tuning.read_plan(f"line forward {backend} | {setting}")
    rows = list(trial.measure(Options(seconds=0)))
    assert [(row.backend, row.ours.failure) for row in rows] == [("shipped", ""), (setting, "")]
    assert keys[0] > 16 == keys[-1]


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        (None, "No such file"),
        ("", "has no rows"),
        (GOOD, "needs a GPU"),
        (GOOD + "d128-1k forward", "row 3 of the plan, 'd128-1k forward': it must begin with"),
        ("d128-1k sideways cuda_tiled", "'sideways' is not one of"),
        ("d128-1k forward reference", "'reference' is not one of"),
        ("d129 forward cuda_tiled", "no line or group matches 'd129'"),
        ("decode forward cuda_tiled", "is not a line of one"),
        ("d128-1k forward cuda_tiled | stages", "'stages' must be a name"),
        ("d256-1k forward cuda_tiled | clustered=True", "the head dim alone decides"),
    ],
)
def test_faults_are_named(tmp_path, capsys, monkeypatch, plan, words):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    if plan is not None:
        (tmp_path / "plan").write_text(plan)
    with pytest.raises(SystemExit):
        tuning.main([str(tmp_path / "plan")])
    assert words in capsys.readouterr().err
