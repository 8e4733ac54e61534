"""The cache of compiled kernels: whatever happens to it costs a recompile and no more."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from attn.jit import compiler, disk_cache


def source(value=1, header=""):
    files = {"tiny.cu": f'extern "C" __global__ void tiny(int* x) {{ *x = {value}; }}', "other.cuh": header}
    return compiler.Source("tiny.cu", files, "sm_90a")


@pytest.fixture
def compiles(nvrtc, monkeypatch, tmp_path):
    monkeypatch.setenv("ATTN_CACHE_DIR", str(tmp_path / "cache"))
    seen, real = [], compiler.compile_source
    monkeypatch.setattr(compiler, "compile_source", lambda source: seen.append(source) or real(source))
    return seen


def test_a_kernel_is_compiled_once(compiles):
    first = compiler.cubin_of(source())
    assert first.startswith(b"\x7fELF")
    assert compiler.cubin_of(source()) == first
    assert len(compiles) == 1


def test_the_key_covers_source_options_and_compiler(compiles, monkeypatch, nvrtc):
    compiler.cubin_of(source())
    compiler.cubin_of(source(2))
    monkeypatch.setattr(compiler, "OPTIONS", (*compiler.OPTIONS, "-lineinfo"))
    compiler.cubin_of(source())
    monkeypatch.setattr("attn.jit.nvrtc.load", lambda: nvrtc._replace(version=(99, 0)))
    compiler.cubin_of(source())
    compiler.cubin_of(source(header="// changed"))
    assert len(compiles) == 5


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-40], lambda data: b"x" + data[1:]])
def test_a_damaged_file_is_replaced(compiles, damage):
    good = compiler.cubin_of(source())
    (path,) = disk_cache.directory().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert compiler.cubin_of(source()) == good
    assert compiler.cubin_of(source()) == good
    assert len(compiles) == 2


def test_another_kernels_file_is_not_taken(compiles):
    wanted = compiler.cubin_of(source())
    (path,) = disk_cache.directory().iterdir()
    compiler.cubin_of(source(2))
    (other,) = set(disk_cache.directory().iterdir()) - {path}
    other.replace(path)
    assert compiler.cubin_of(source()) == wanted


def test_a_cache_that_cannot_be_written_is_done_without(compiles):
    disk_cache.directory().write_text("a file, where the folder should be")
    assert compiler.cubin_of(source()) == compiler.cubin_of(source())
    assert len(compiles) == 2


def test_racing_writers_leave_one_whole_file(compiles):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(compiler.cubin_of, [source()] * 4))) == 1
    compiles.clear()
    compiler.cubin_of(source())
    assert (len(list(disk_cache.directory().iterdir())), compiles) == (1, [])


def test_a_compile_error_carries_the_log(compiles):
    with pytest.raises(RuntimeError, match="no_such_name"):
        compiler.cubin_of(source("no_such_name"))
