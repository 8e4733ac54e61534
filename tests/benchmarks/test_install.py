import importlib.util
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from benchmarks import install, installed, trained


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_PEERS", str(tmp_path))
    monkeypatch.setattr(trained, "capture", Path.touch)
    return tmp_path


def test_the_folder_gets_packages_a_library_and_inputs(folder, monkeypatch):
    def pip(command, check):
        assert command[command.index("--python-version") + 1] == "3.12" and "--no-deps" in command
        if "install" in command:
            Path(command[command.index("--target") + 1], "a_peer_for_this_test.py").write_text("ANSWER = 42")
        else:
            with zipfile.ZipFile(Path(command[command.index("--dest") + 1], "xformers.whl"), "w") as wheel:
                wheel.writestr(install.FA3_MEMBER, "code")

    monkeypatch.setattr(subprocess, "run", pip)
    install.main(["--python", "3.12"])
    assert (folder / installed.FA3_LIBRARY).read_text() == "code" and (folder / trained.FILE).exists()
    monkeypatch.setattr("sys.path", [])
    monkeypatch.setattr(installed, "open_folder", installed.open_folder.__wrapped__)
    assert installed.installed("a_peer_for_this_test").ANSWER == 42
    assert importlib.util.find_spec("flash_attn_3") is None  # xformers imports it if it can find it


def test_a_package_can_be_kept_from_one_that_loads(folder, monkeypatch):
    looks = "import importlib.util\nSEES = [name for name in ('zipfile', 'a_clash') if importlib.util.find_spec(name)]"
    (folder / "a_curious_package.py").write_text(looks)
    (folder / "a_clash.py").touch()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(installed, "open_folder", lambda: None)
    assert installed.installed("a_curious_package", without=("zipfile", "a_clash")).SEES == []
    assert sys.modules["zipfile"] is zipfile and importlib.util.find_spec("a_clash")


def test_a_failure_of_pip_is_reported(folder, monkeypatch, capsys):
    def pip(command, check):
        raise subprocess.CalledProcessError(1, command)

    monkeypatch.setattr(subprocess, "run", pip)
    with pytest.raises(SystemExit):
        install.main([])
    assert "pip could not fetch" in capsys.readouterr().err
