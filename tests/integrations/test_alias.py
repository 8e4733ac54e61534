"""The alias changes a whole process, so these tests start their own."""

import importlib.util
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from attn.__main__ import main
from attn.integrations.xformers import install
from attn.integrations.xformers._alias import SITE

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


def run(*arguments, options=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    command = [sys.executable, *options, "-m", "attn", "run", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("programs", ["projects", "diffusers_models"])
def test_unchanged_programs_run_under_the_alias(programs):
    if programs == "diffusers_models" and importlib.util.find_spec("diffusers") is None:
        pytest.skip("needs diffusers")
    finished = run("-m", "pytest", HERE / "under_alias" / f"{programs}.py", "-q", "-p", "no:cacheprovider")
    assert finished.returncode == 0 and "skipped" not in finished.stdout, finished.stdout + finished.stderr


def test_a_script_starts_as_under_python_and_its_children_get_the_alias(tmp_path):
    (tmp_path / "neighbour.py").write_text("from xformers.ops.fmha.attn_bias import LowerTriangularMask as Mask")
    (tmp_path / "script.py").write_text(
        """
import importlib.metadata, multiprocessing, os, sys, types
assert "torch" not in sys.modules and os.path.isabs(__file__) and sys.dont_write_bytecode
sys.modules["diffusers"] = types.ModuleType("diffusers")  # it is the first to import xformers, and finds it
from neighbour import Mask

def report(who):
    print(who, Mask.__module__, importlib.metadata.version("xformers"), flush=True)

if __name__ == "__main__":
    print(sys.argv[1:], "_site" in os.environ["PYTHONPATH"], flush=True)
    child = multiprocessing.get_context("spawn").Process(target=report, args=("child",))
    child.start()
    child.join()
    sys.exit(3)
"""
    )
    finished = run(os.path.relpath(tmp_path / "script.py", ROOT), "--help", "--", "-m", options=["-B"])
    assert finished.stdout.splitlines() == ["['--help', '--', '-m'] True", "child attn.bias 0.0.35"], finished.stderr
    assert finished.returncode == 3 and "already looked" not in finished.stderr


def test_a_programs_own_attn_py_is_named(tmp_path):
    (tmp_path / "attn.py").touch()
    command, environment = [sys.executable, "-c", "import xformers"], os.environ | {"PYTHONPATH": SITE}
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "attn.py hides the package attn" in finished.stderr


def test_a_missing_script_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["run", "absent.py"])
    assert "no script 'absent.py'" in capsys.readouterr().err


def test_an_interpreter_that_would_lose_the_alias_is_refused(capsys, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("attn.__main__.sys", types.SimpleNamespace(flags=types.SimpleNamespace(ignore_environment=1)))
        main(["run", __file__])
    assert "ignore PYTHONPATH" in capsys.readouterr().err


def test_the_real_xformers_is_never_displaced(monkeypatch):
    real, path = types.ModuleType("xformers"), list(sys.path)
    monkeypatch.setitem(sys.modules, "xformers", real)
    with pytest.raises(RuntimeError, match="xformers is already imported"):
        install()
    assert sys.modules["xformers"] is real and sys.path == path
