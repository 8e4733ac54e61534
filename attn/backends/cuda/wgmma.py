"""Writes `wgmma.cuh`. An instruction names each accumulator register, so every width needs its own wrappers."""

from collections.abc import Iterable


def header(widths: Iterable[int], element: str) -> str:
    """`element` is PTX's name for the operands' type."""
    structs = "".join(_struct(width, element) for width in sorted(set(widths)))
    return f'#pragma once\n#include "config.cuh"\ntemplate <int N> struct Wgmma;\n{structs}'


def _struct(width: int, element: str) -> str:
    size = width // 2

    def wrapper(name: str, left_in_registers: bool, element: str = element) -> str:
        a, b, c, d, e, f, g = (f"%{size + i}" for i in range(7))
        # `assign` must not read the accumulator, or its registers would be live from the kernel's start.
        outputs = ", ".join(f'"{"=" if name == "assign" else "+"}f"(c[{i}])' for i in range(size))
        keep = "false" if name == "assign" else "true"
        if left_in_registers:
            template, left = "int TRANSPOSE_B", "const u32* a"
            inputs = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)keep), "n"(TRANSPOSE_B)'
            operands, flag = f"{{{a}, {b}, {c}, {d}}}, {e}, p, 1, 1, {g}", f
        else:
            template, left = "int TRANSPOSE_A, int TRANSPOSE_B", "u64 a"
            inputs = '"l"(a), "l"(b), "r"((int)keep), "n"(TRANSPOSE_A), "n"(TRANSPOSE_B)'
            operands, flag = f"{a}, {b}, p, 1, 1, {d}, {e}", c
        accumulators = ", ".join(f"%{i}" for i in range(size))
        instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{element}.{element}"
        return (
            f"  template <{template}> static DEV void {name}(float* c, {left}, u64 b, bool keep = {keep}) {{\n"
            f'    asm volatile("{{.reg .pred p; setp.ne.b32 p, {flag}, 0; "\n'
            f'                 "{instruction} {{{accumulators}}}, {operands};}}"\n'
            f"                 : {outputs} : {inputs});\n  }}\n"
        )

    wrappers = "".join(wrapper(name, left) for name in ("assign", "add") for left in (False, True))
    wrappers += wrapper("add_bfloat16", True, "bf16")
    return f"template <> struct Wgmma<{width}> {{\n{wrappers}}};\n"


def fp8_header(widths: Iterable[int]) -> str:
    """Products of 8-bit operands, which cannot be transposed."""
    structs = "".join(_fp8_struct(width, element) for width in sorted(set(widths)) for element in ("e4m3", "s8"))
    return f"#pragma once\ntemplate <int N> struct WgmmaE4m3;\ntemplate <int N> struct WgmmaS8;\n{structs}"


def _fp8_struct(width: int, element: str) -> str:
    size = width // 2
    total, signs = ("s32", "") if element == "s8" else ("f32", ", 1, 1")

    def wrapper(name: str, left_in_registers: bool) -> str:
        outputs = ", ".join(f'"{"=" if name == "assign" else "+"}r"((u32&)c[{i}])' for i in range(size))
        keep, b, a0, a1, a2, a3 = (f"%{size + i}" for i in range(6))
        left, inputs, a = "u64 a", '"l"(a)', a0
        if left_in_registers:
            left, inputs = "const u32* a", '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])'
            a = f"{{{a0}, {a1}, {a2}, {a3}}}"
        accumulators = ", ".join(f"%{i}" for i in range(size))
        instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k32.{total}.{element}.{element}"
        return (
            f"  static DEV void {name}(float* c, {left}, u64 b, int keep) {{\n"
            f'    asm volatile("{{.reg .pred p; setp.ne.b32 p, {keep}, 0; "\n'
            f'                 "{instruction} {{{accumulators}}}, {a}, {b}, p{signs};}}"\n'
            f'                 : {outputs} : "r"(keep), "l"(b), {inputs});\n  }}\n'
        )

    wrappers = "".join(wrapper(name, left) for name in ("assign", "add") for left in (False, True))
    return f"template <> struct Wgmma{element.capitalize()}<{width}> {{\n{wrappers}}};\n"
