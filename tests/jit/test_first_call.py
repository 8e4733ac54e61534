"""What a process loads for its first call, and when it believes an earlier one's note about NVRTC."""

import functools
import os
import sys

import pytest

from attn.jit import disk_cache
from attn.jit import nvrtc as installation
from tests.test_structure import HEAVY, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cuda_tiled needs Linux")

CALLS = """
import sys, torch, attn
from tests.backends.cuda import without_gpu

without_gpu.pretend()
leaf = torch.ones(1, requires_grad=True)
(leaf * 2).backward(torch.ones_like(leaf))  # autograd has imports of its own
query, mask = torch.zeros(1, 256, 2, 64, dtype=torch.bfloat16), attn.bias.LowerTriangularMask()
before, mapped = set(sys.modules), open("/proc/self/maps").read().count("/libnvrtc")

chosen = attn.explain(query, query, query, mask)
assert chosen.forward == chosen.backward == "cuda_tiled", chosen
attn.memory_efficient_attention(query, query, query, mask)
query.requires_grad_()
attn.memory_efficient_attention(query, query, query, mask).backward(query.detach())
"""


def test_kernels_on_disk_need_no_import_and_no_compiler(nvrtc, monkeypatch, tmp_path):
    monkeypatch.setenv("ATTN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run(CALLS + "assert 'triton' not in set(sys.modules) - before", tmp_path)
    nothing_new = """
assert set(sys.modules) == before, set(sys.modules) - before
assert open("/proc/self/maps").read().count("/libnvrtc") == mapped
"""
    run(CALLS + nothing_new, tmp_path)

    without_packages = f"""
import sys
sys.modules.update(dict.fromkeys({HEAVY}))
import torch, attn
from tests.backends.cuda import without_gpu

without_gpu.pretend()
chosen = attn.explain(*[torch.zeros(1, 256, 2, 64, dtype=torch.bfloat16)] * 3)
assert chosen.forward == "reference", chosen
assert "pip install cupy-cuda" in chosen.forward_reasons["cuda_tiled"][0], chosen
assert "Triton cannot be imported" in chosen.forward_reasons["triton_tiled"][0], chosen
"""
    run(without_packages, tmp_path)


BINDING = """
import mmap, os

with open(os.environ["LIBRARY"]) as file:
    library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

def getVersion():
    return 13, int(library[:])
"""


@pytest.fixture
def site(monkeypatch, tmp_path):
    """A stand-in for CuPy, and for a library that holds its minor version."""
    for name, text in {"binder/__init__.py": "", "binder/nvrtc.py": BINDING, "lib/libnvrtc.so": "0"}.items():
        path = tmp_path / "site" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))  # so that a change shows, however coarse the clock
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("LIBRARY", str(tmp_path / "site/lib/libnvrtc.so"))
    monkeypatch.setenv("ATTN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(installation, "_BINDING", "binder.nvrtc")
    monkeypatch.setattr(installation, "_PACKAGES", ("binder",))
    return tmp_path / "site"


def as_a_new_process(ask=lambda: installation.nvrtc_version()):
    """The answer, and whether it took an import."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("nvrtc", "_noted_version", "_note_path"):
            patch.setattr(installation, name, functools.cache(getattr(installation, name).__wrapped__))
        try:
            return ask(), "binder" in sys.modules
        finally:
            sys.modules.pop("binder", None)
            if binding := sys.modules.pop("binder.nvrtc", None):
                binding.library.close()


@pytest.mark.parametrize("changed", ["binder/__init__.py", "binder/nvrtc.py", "lib/libnvrtc.so", "lib", "."])
def test_a_note_lasts_until_a_file_changes(site, changed):
    assert as_a_new_process() == ((13, 0), True)
    assert as_a_new_process() == ((13, 0), False)
    os.utime(site / changed)
    assert as_a_new_process() == ((13, 0), True)
    assert as_a_new_process() == ((13, 0), False)


def test_an_upgraded_or_removed_library_is_noticed(site):
    as_a_new_process()
    (site / "lib/libnvrtc.so").write_text("1")
    assert as_a_new_process() == ((13, 1), True)
    (site / "lib/libnvrtc.so").unlink()
    with pytest.raises(FileNotFoundError):
        as_a_new_process()


def test_another_search_path_has_another_note(site, monkeypatch):
    as_a_new_process()
    monkeypatch.setenv("CUDA_HOME", str(site))
    assert as_a_new_process() == ((13, 0), True)


def test_a_note_that_proves_wrong_is_withdrawn(site, monkeypatch):
    as_a_new_process()
    monkeypatch.delenv("LIBRARY")
    for ask in (lambda: installation.nvrtc(), lambda: installation.nvrtc_version()):
        with pytest.raises(KeyError):
            as_a_new_process(ask)


def test_a_damaged_or_unwritable_note_costs_an_import(site):
    as_a_new_process()
    (note,) = disk_cache.directory().iterdir()
    note.write_bytes(note.read_bytes().replace(b"[13, 0]", b"[13, 7]"))
    assert as_a_new_process() == ((13, 0), True)
    note.unlink()
    note.parent.rmdir()
    note.parent.write_text("a file, where the folder should be")
    assert as_a_new_process() == as_a_new_process() == ((13, 0), True)
