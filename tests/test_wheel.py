import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAIN_JOB = """
import sys, torch, attn

assert attn.__file__.startswith(sys.argv[1]), attn.__file__
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
inputs = [torch.randn(2, 200, 4, 64, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]
out = attn.memory_efficient_attention(*inputs, attn.bias.LowerTriangularMask())
heads_first = (tensor.transpose(1, 2).float() for tensor in inputs)
expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2).to(dtype)
ours, theirs = ((result, *torch.autograd.grad(result.sum(), inputs)) for result in (out, expected))
torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=1e-2)
"""


def test_the_wheel_carries_the_whole_package_and_nothing_else_and_runs(tmp_path, tmp_path_factory):
    pytest.importorskip("setuptools", minversion="77")
    shutil.copytree(ROOT / "attn", tmp_path / "attn", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    sources = {path.relative_to(tmp_path).as_posix() for path in (tmp_path / "attn").rglob("*") if path.is_file()}

    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)

    (wheel,) = (tmp_path / "dist").glob("attn-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        carried = set(archive.namelist())
        archive.extractall(site := tmp_path_factory.mktemp("site"))
    assert {name for name in carried if not name.split("/")[0].endswith(".dist-info")} == sources
    assert "attn/py.typed" in carried
    assert any(name.endswith("/LICENSE") for name in carried)
    kernels = {Path(name).suffix for name in carried if name.startswith("attn/backends/cuda/csrc/")}
    assert kernels >= {".cu", ".cuh"}

    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), environment.get("PYTHONPATH")]))
    subprocess.run([sys.executable, "-c", MAIN_JOB, site], cwd=site.parent, env=environment, check=True)
