import pytest

from benchmarks import tuning

GOOD = "d128-1k forward cuda_tiled | overlap=False | stages=3 block_keys=96\n\n"


def test_a_plan_gives_a_trial_for_each_line():
    (trial,) = tuning.read_plan(GOOD)
    assert list(trial.settings.values()) == [{}, {"overlap": False}, {"stages": 3, "block_keys": 96}]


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
