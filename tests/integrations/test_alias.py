"""The alias changes a whole process, so these tests start their own."""

import importlib.util
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from attn.__main__ import main
from attn.integrations import flash_attn, flash_attn_3, xformers
from attn.integrations._alias import site_of

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


def run(*arguments, options=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    command = [sys.executable, *options, "-m", "attn", "run", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("programs", ["projects", "diffusers_models", "transformers_models"])
def test_unchanged_programs_run_under_the_alias(programs):
    if programs != "projects" and importlib.util.find_spec(host := programs.removesuffix("_models")) is None:
        pytest.skip(f"needs {host}")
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
    command, environment = [sys.executable, "-c", "import xformers"], os.environ | {"PYTHONPATH": site_of("xformers")}
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "attn.py hides the package attn" in finished.stderr


def test_a_missing_script_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["run", "absent.py"])
    assert "no script 'absent.py'" in capsys.readouterr().err


def test_an_interpreter_that_would_lose_the_alias_is_refused(capsys, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("attn._run.sys", types.SimpleNamespace(flags=types.SimpleNamespace(ignore_environment=1)))
        main(["run", __file__])
    assert "ignore PYTHONPATH" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "alias"), [("xformers", xformers), ("flash_attn", flash_attn), ("flash_attn_interface", flash_attn_3)]
)
def test_a_library_that_is_already_imported_is_never_displaced(monkeypatch, name, alias):
    real, path = types.ModuleType(name), list(sys.path)
    monkeypatch.setitem(sys.modules, name, real)
    with pytest.raises(RuntimeError, match=f"{name} is already imported"):
        alias.install()
    assert sys.modules[name] is real and sys.path == path


@pytest.mark.parametrize(
    ("flag", "offered"), [("--no-flash-attn-3", "['xformers', 'flash_attn']"), ("--no-flash-attn", "['xformers']")]
)
def test_flash_attention_can_be_withheld_even_inside_another_run(tmp_path, flag, offered):
    (tmp_path / "script.py").write_text(
        """
from importlib.util import find_spec
specs = map(find_spec, ["xformers", "flash_attn", "flash_attn_3", "flash_attn_interface"])
print([spec.name for spec in specs if spec and "_sites" in str(spec.origin)])
"""
    )
    finished = run("-m", "attn", "run", flag, tmp_path / "script.py")
    assert finished.stdout.strip() == offered, finished.stderr


def test_an_installed_flash_attn_still_supplies_the_modules_that_attn_lacks(tmp_path):
    real = tmp_path / "installed" / "flash_attn"
    (real / "ops").mkdir(parents=True)
    (real / "cute").mkdir()
    (real / "__init__.py").write_text("raise OSError('built for another torch')")
    (real / "ops" / "rms_norm.py").write_text("from flash_attn import flash_attn_func as attention")
    (real / "cute" / "__init__.py").write_text("from .interface import version")
    (real / "cute" / "interface.py").write_text("version = 4")
    (tmp_path / "script.py").write_text(
        f"""
import sys
sys.path.append({str(real.parent)!r})
from flash_attn.ops.rms_norm import attention
from flash_attn import cute
import flash_attn.cute.interface
print(attention.__module__, cute.version, cute is flash_attn.cute)
"""
    )
    finished = run(tmp_path / "script.py")
    assert finished.stdout.strip() == "attn.integrations.flash_attn.flash_attn_interface 4 True", finished.stderr
