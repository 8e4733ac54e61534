"""The cases for compute-sanitizer still run, so that nobody finds out otherwise on a rented GPU."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("family", ["cuda_tiled", "fp8", "triton_tiled", "rocm_qr", "split_k", "cache"])
def test_a_run_without_the_sanitizer(family):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.sanitize", family]
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
