"""From 16-bit words of codes to 16-bit floats, exactly. Plane p is the p-th code of every word.

A GPU converts numbers at a fraction of the rate at which it reads codes. So on NVIDIA the bits are moved into place
two words at a time, by one of four methods:

    software   gives the codes' values, by instructions that every GPU from sm_80 on has
    hardware   does so by the FP8 conversion of sm_89 and later, which gives float16 alone
    shrunk     saves an instruction by leaving an FP8 code 256 times too small, in float16
    biased     saves an instruction by leaving 128 added to an INT4 code in bfloat16
"""

import triton
import triton.language as tl

from attn.backends.triton.common.codes import byte_values
from attn.backends.triton.common.numerics import narrow


@triton.constexpr_function
def int4_origin(method: str) -> int:
    """The INT4 code that would unpack to 0. Values around 0 do not magnify the rounding of what they multiply."""
    return -128 if method == "biased" else 8


@triton.constexpr_function
def float16_unit(method: str) -> int:
    """What 1 stands for, if the method gives float16 alone. Otherwise 0."""
    return {"hardware": 1, "shrunk": 256}.get(method, 0)


@triton.jit
def unpack(
    words: tl.tensor,
    plane: tl.constexpr,
    format: tl.constexpr,
    method: tl.constexpr,
    dtype: tl.constexpr,
    ptx: tl.constexpr,
) -> tl.tensor:
    if ptx:
        code: tl.constexpr = _ptx(format, method, plane, dtype == tl.bfloat16)
        values = tl.inline_asm_elementwise(code, "=r,r", [words], tl.int16, True, 2).to(dtype, bitcast=True)
    elif format == "int4":
        values = narrow((((words >> 4 * plane) & 15) - int4_origin(method)).to(tl.float32), dtype)
    else:
        values = narrow(byte_values((words << 8 - 8 * plane) >> 8, format), dtype)
    return values


@triton.constexpr_function
def _ptx(format: str, method: str, plane: int, bfloat: bool) -> str:
    """Turns the two words in $1 into two floats in $0."""
    fma = "fma.rn.bf16x2" if bfloat else "fma.rn.f16x2"
    and_or, and_xor = 0xEA, 0x6A  # truth tables of lop3

    def both(half: int) -> str:
        return hex(half * 0x10001)

    if method == "hardware":
        lines = [
            "prmt.b32 x, $1, 0, 0x3120",  # a plane in each half
            "mov.b32 {half0,half1}, x",
            f"cvt.rn.f16x2.e4m3x2 $0, half{plane}",
        ]
    elif method == "biased":
        lines = [f"shr.b32 x, $1, {4 * plane}", f"lop3.b32 $0, x, {both(15)}, {both(0x4300)}, {and_or}"]
    elif format == "fp8_e4m3":
        # Lay sign, exponent and mantissa into a float's own fields, and correct the exponent's bias.
        shift, fields, rebias, probe = (4, 0x87F0, 0x7B80, 0x7B10) if bfloat else (7, 0xBF80, 0x5C00, 0x5880)
        lines = [
            f"prmt.b32 x, $1, 0, {hex(0xA280 + 0x1111 * plane)}",  # each byte, extended by its sign
            f"shl.b32 x, x, {shift}",
            f"and.b32 x, x, {both(fields)}",
            f"mov.b32 zero, {both(0x8000)}",
        ]
        if method == "shrunk":
            probe += 8 << 10  # 256 times larger: 8 more in a float16's exponent
        else:
            lines += [f"mov.b32 c, {both(rebias)}; {fma} x, x, c, zero"]
        # NaN's code reads as 480, the one value that overflows when multiplied by the probe. inf * 0 is NaN.
        lines += [f"mov.b32 c, {both(probe)}; {fma} y, x, c, zero", f"{fma} $0, y, zero, x"]
    else:
        # Put in the mantissa of a float whose last place is 1 (128, or 1024), an integer is added to it.
        lines = [f"shr.b32 x, $1, {(4 if format == 'int4' else 8) * plane}"]
        if format == "int4":
            base = 0x4300 if bfloat else 0x6400
            lines += [f"lop3.b32 x, x, {both(15)}, {both(base)}, {and_or}", f"mov.b32 y, {both(0x8008 | base)}"]
        elif bfloat:  # Seven bits fit. The sign bit chooses between subtracting 128 and 256.
            lines += [f"lop3.b32 y, x, {both(0x80)}, {both(0xC300)}, {and_or}"]
            lines += [f"lop3.b32 x, x, {both(0x7F)}, {both(0x4300)}, {and_or}"]
        else:
            lines += [f"lop3.b32 x, x, {both(0xFF)}, {both(0x6480)}, {and_xor}", f"mov.b32 y, {both(0xE480)}"]
        lines += [f"mov.b32 c, {both(0x3F80 if bfloat else 0x3C00)}; {fma} $0, x, c, y"]
    return "{ .reg .b32 x, y, c, zero; .reg .b16 half0, half1; " + "; ".join(lines) + "; }"
