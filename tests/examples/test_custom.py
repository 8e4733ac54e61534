import re

import pytest


def test_the_table_learns_the_lag_and_is_drawn(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    from examples import custom

    custom.main(["--steps", "40", "--length", "72", "--picture", str(tmp_path / "picture.png")])
    printed = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert first > 3 and last < 0.3
    assert re.search(r"the heads look \[.*\b7\b.*\] back", printed)
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
