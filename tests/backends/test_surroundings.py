"""Launches on a machine with no writable home, and at the limits of a grid."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

ROOT = Path(__file__).parents[2]
FOLDERS = ("TRITON_HOME", "TRITON_CACHE_DIR", "XDG_CACHE_HOME", "ATTN_CACHE_DIR", "CUPY_CACHE_DIR")
COMPILE = """
import torch
from attn.distributed._kernels import add_into
from tests.backends.triton_compile import pretending
with pretending("sm_80") as kernels:
    add_into(*torch.zeros(2, 1, 1, 1, 16))
assert kernels[0].asm["cubin"]
"""
ATTEND = """
import attn, torch
for dtype in (torch.float32, torch.bfloat16):
    x = torch.ones(1, 300, 2, 64, dtype=dtype, device="cuda")
    torch.testing.assert_close(attn.memory_efficient_attention(x, x, x), x, rtol=1e-2, atol=0)
"""


def run_without_a_home(program, tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder under a file
    environment = {name: value for name, value in os.environ.items() if name not in (*FOLDERS, "TRITON_INTERPRET")}
    environment |= {"HOME": str(tmp_path / "file" / "home"), "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not list(tmp_path.glob("attn-*"))
    return done.stderr


def test_triton_compiles_without_a_home(tmp_path):
    pytest.importorskip("triton")
    assert "Set TRITON_CACHE_DIR" in run_without_a_home(COMPILE, tmp_path)


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
def test_nvrtc_loads_without_a_home(tmp_path):
    run_without_a_home("from attn.jit import nvrtc; nvrtc.load()", tmp_path)


@pytest.mark.gpu
def test_attention_runs_without_a_home(tmp_path):
    run_without_a_home(ATTEND, tmp_path)


@pytest.mark.parametrize(
    ("hip", "lanes", "most"), [(None, 32, 2**31 - 1), ("7.1", 64, 2**24 - 1), ("7.1", 32, 2**25 - 1)]
)
def test_a_grid_too_large_for_the_gpu_is_refused(monkeypatch, hip, lanes, most):
    pytest.importorskip("triton")
    from attn.backends.triton.common.launch import Tiles, launch

    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(warp_size=lanes))
    kernel, tiles = mock.MagicMock(), Tiles(16, 16, warps=4, stages=1)
    launch(kernel, most, tiles)
    with pytest.raises(ValueError, match="split the batch"):
        launch(kernel, most + 1, tiles)
    kernel.__getitem__.assert_called_once_with((most,))
