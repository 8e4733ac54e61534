"""The PTX that decodes codes on NVIDIA, which Triton's interpreter cannot run, evaluated on every 16-bit word."""

import functools
import operator

import pytest
import torch

from attn.core.quantized import ENCODINGS, decode

unpack = pytest.importorskip("attn.backends.triton.decode.unpack")

WORD = 0xFFFFFFFF


def floats(register, dtype):
    return register.to(torch.int32).view(dtype)


def prmt(a, b, selector):
    source, result = a | b << 32, 0
    for place in range(4):
        choice = selector >> 4 * place & 15
        byte = source >> 8 * (choice & 7) & 0xFF
        result = result | (torch.where(choice & 8 > 0, (byte >> 7) * 0xFF, byte) << 8 * place)
    return result


def lop3(a, b, c, table):
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table[0] >> i & 1]
    return functools.reduce(operator.or_, terms)


def fma(dtype, *registers):
    a, b, c = (floats(register, dtype).double() for register in registers)
    return (a * b + c).to(dtype).view(torch.int32).long()


def from_e4m3(half):
    codes = torch.stack([half & 0xFF, half >> 8], 1).to(torch.uint8).view(torch.float8_e4m3fn)
    return codes.half().view(torch.int32)[:, 0].long()


INSTRUCTIONS = {
    "cvt.rn.f16x2.e4m3x2": from_e4m3,
    "mov.b32": lambda a: a,
    "and.b32": operator.and_,
    "shl.b32": operator.lshift,
    "shr.b32": operator.rshift,
    "prmt.b32": prmt,
    "lop3.b32": lop3,
    "fma.rn.f16x2": functools.partial(fma, torch.float16),
    "fma.rn.bf16x2": functools.partial(fma, torch.bfloat16),
}


def evaluate(ptx, argument):
    registers = {"$1": argument}
    for statement in ptx.strip("{}; ").split(";")[2:]:
        name, result, *operands = statement.replace(", ", " ").split()
        values = [registers[x] if x in registers else torch.full_like(argument, int(x, 0)) for x in operands]
        registers[result] = word = INSTRUCTIONS[name](*values) & WORD
        if result.startswith("{"):
            registers.update(zip(result.strip("{}").split(","), (word & 0xFFFF, word >> 16), strict=True))
    return registers["$0"]


METHODS = [(format, "software", dtype) for format in ENCODINGS for dtype in (torch.bfloat16, torch.float16)]
METHODS += [("fp8_e4m3", method, torch.float16) for method in ("hardware", "shrunk")]
METHODS += [("int4", "biased", torch.bfloat16)]


@pytest.mark.parametrize(("format", "method", "dtype"), METHODS, ids=str)
def test_every_word_is_decoded_exactly(format, method, dtype):
    low = torch.arange(1 << 16)
    pairs = low | torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0)) << 16
    planes = 2 * ENCODINGS[format].per_byte
    codes = pairs.to(torch.int32).view(ENCODINGS[format].dtype)
    expected = decode(codes, torch.ones(()), None, torch.float32).view(-1, planes)
    if format == "int4":
        expected -= unpack.int4_origin(method)
    expected /= unpack.float16_unit(method) or 1
    for plane in range(planes):
        values = floats(evaluate(unpack._ptx(format, method, plane, dtype == torch.bfloat16), pairs), dtype)
        torch.testing.assert_close(values.float(), expected[:, plane], atol=0, rtol=0, equal_nan=True)
