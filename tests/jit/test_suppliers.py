"""Every kernel compiles through each supplier of NVRTC alone, and with the oldest and the newest NVRTC."""

import sys
from pathlib import Path

import pytest

from attn.jit.nvrtc import OLDEST, Unavailable, load
from tests.test_structure import run

COMPILE = """
from dataclasses import replace
import torch
from attn.backends.cuda import backward_tiles, decode_tiles, forward_tiles, fp8_tiles, quantize, wide_decode
from attn.backends.cuda.variants import Features
from attn.jit import compiler, nvrtc

features, dtype = Features(head_dim=64, value_dim=64, packed=True, ragged=True, left_bound=True), torch.bfloat16
plain, codes, latent = decode_tiles.Coding(dtype), decode_tiles.Coding(torch.int8), Features(dtype, 576, 512)
for variant in (
    forward_tiles.choose(features, 2, dtype, sinks=True, page_size=16, long_sums=True),
    replace(forward_tiles.choose(features, 2, dtype, False, 1, False, (codes, plain)), copied=True),
    backward_tiles.choose(features, dtype, shared_keys=True, ordered=True, rounds=True),
    decode_tiles.choose(features, plain, plain, 4, decode_tiles.Outline(paged=True)),
    wide_decode.WideDecode(features=latent, key=plain, value=plain, value_in_key=True, run=64),
    fp8_tiles.choose(features, False, dtype, sinks=True, raw_queries=True),
    quantize.choose(features, True),
):
    assert compiler.compile_source(variant.source()).cubin.startswith(b"\\x7fELF")
"""


@pytest.mark.slow
@pytest.mark.parametrize("age", ["oldest", "newest"])
def test_cuda_bindings_alone(age, tmp_path):
    site = Path(sys.prefix, "nvrtc", age)
    if not site.is_dir():
        pytest.skip("`make test` installs other releases of NVRTC where there is no GPU")
    (library,) = site.rglob("libnvrtc.so.1?")
    # Loaded first, as torch's CUDA builds do, and without its builtins.
    setup = f"""
import ctypes, sys
sys.path.insert(0, {str(site)!r})
sys.modules["cupy_backends"] = None
ctypes.CDLL({str(library)!r}, ctypes.RTLD_GLOBAL)
"""
    version = f"== {OLDEST}" if age == "oldest" else "> (13, 0)"
    found = f"assert nvrtc.load().supplier == 'cuda-bindings' and nvrtc.load().version {version}, nvrtc.load()"
    run(setup + COMPILE + found, tmp_path)


def test_cupy_alone_with_a_home_that_cannot_be_written(nvrtc, monkeypatch, tmp_path):
    if nvrtc.supplier != "CuPy":
        pytest.skip("needs CuPy")
    (tmp_path / "home").write_text("a file, where the folder should be")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)
    # Only the other supplier's own module is hidden, because CuPy 14.3 imports the rest of cuda-bindings.
    program = """
import sys
sys.modules["cuda.bindings.nvrtc"] = None
from attn.jit import compiler, nvrtc
assert compiler.cubin_of(compiler.Source("k.cu", {"k.cu": "__global__ void k() {}"}, "sm_90a"))
assert nvrtc.load().supplier == "CuPy"
"""
    run(program, tmp_path)


def test_the_error_names_the_module_that_a_supplier_lacks(monkeypatch, tmp_path):
    (tmp_path / "cupy_backends.py").write_text("import a_dependency_of_cupy")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    for name in [name for name in sys.modules if name.startswith("cupy_backends")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(Unavailable, match=r"CuPy .* 'a_dependency_of_cupy'; cuda-bindings .* cuda\.bindings\.nvrtc"):
        load.__wrapped__()
