"""Structs are packed as the compiler lays them out."""

import struct

import pytest

from attn.core.bound import Bound, trace
from attn.jit import compiler, structs

SOURCE = """
typedef unsigned u32; typedef long long i64;
struct alignas(64) Map { char opaque[128]; };
struct Inner {
  static constexpr int IGNORED = 1;
  int small;  // padding follows; then more
  const float *first, *second;
  template <int N> int method() { int local = N; return local; }
};
struct Outer {
  u32 flag;
  Map map;
  Inner inner[COUNT];
  float last;
};
"""
OUTER = structs.declared("Outer", SOURCE, {"COUNT": 2})


def test_the_compiler_agrees_on_every_offset(nvrtc):
    facts = [f"sizeof(Outer) == {OUTER.size}", f"sizeof(Inner) == {OUTER.members['inner'][1].size // 2}"]
    reads = [f"(char*)&o.{name} - (char*)&o != {offset}" for name, (offset, _) in OUTER.members.items()]
    # A call that is not optimised away fails to link.
    kernel = f"__device__ void wrong(); __global__ void k(Outer o) {{ if ({' || '.join(reads)}) wrong(); }}"
    text = f"constexpr int COUNT = 2;{SOURCE}static_assert({' && '.join(facts)});{kernel}"
    assert compiler.compile_source(compiler.Source("k.cu", {"k.cu": text}, "sm_90a")).cubin


def test_bound_values_are_packed_like_plain_ones():
    def pack(address, last):
        return OUTER.pack({"flag": 7, "inner": [None, {"small": -1, "second": address}], "last": last})

    packed = trace(lambda: pack(Bound("address"), Bound("last")), ["address", "last"])(1 << 40, 0.5)
    assert packed == pack(1 << 40, 0.5) == struct.pack("=I60x128x24xi4xQQf12x", 7, -1, 0, 1 << 40, 0.5)


def test_a_field_that_the_struct_lacks_is_an_error():
    with pytest.raises(KeyError, match="flags"):
        OUTER.pack({"flags": 1})
