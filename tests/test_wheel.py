import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_the_wheel_carries_the_whole_package_and_nothing_else(tmp_path):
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
    assert {name for name in carried if not name.split("/")[0].endswith(".dist-info")} == sources
    assert "attn/py.typed" in carried
    assert any(name.endswith("/LICENSE") for name in carried)
    kernels = {Path(name).suffix for name in carried if name.startswith("attn/backends/cuda_tiled/kernels/")}
    assert kernels >= {".cu", ".cuh"}
