"""`make nvidia`, with a stand-in for Python."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

PYTHON = """#!/bin/sh
case "$*" in
    -m*) echo "$ATTN_TARGET $2"; test "$2" != "$FAILING" ;;
esac
"""


def make_nvidia(folder, *arguments):
    python = folder / "bin" / "python"
    python.parent.mkdir()
    python.write_text(PYTHON)
    python.chmod(0o755)
    command = ["make", "-s", "-o", f"{folder}/.dev", "nvidia", f"VENV={folder}", *arguments]
    environment = {"PATH": os.environ["PATH"]}
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    return finished.returncode, finished.stdout.splitlines()


@pytest.mark.parametrize(("arguments", "target"), [([], ""), (["ATTN_TARGET=sm_75"], "sm_75")])
def test_the_tests_come_first_and_both_steps_get_the_target(tmp_path, arguments, target):
    assert make_nvidia(tmp_path, *arguments) == (0, [f"{target} pytest", f"{target} benchmarks"])


def test_kernels_that_fail_their_tests_are_not_timed(tmp_path):
    assert make_nvidia(tmp_path, "FAILING=pytest") == (2, [" pytest"])
