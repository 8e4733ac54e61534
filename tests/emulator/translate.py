"""Compiles a CUDA kernel for the CPU. Each `asm` statement becomes calls of the functions in instructions.h."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

from attn.jit import disk_cache

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-w", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-U_FORTIFY_SOURCE"]
FLAGS += ["-fcf-protection=none"] * (os.uname().machine == "x86_64")  # a shadow stack would stop the coroutines
FLAGS += os.environ.get("ATTN_EMULATOR_FLAGS", "").split()

ASM = re.compile(r'\basm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);', re.DOTALL)
CONSTRAINT = re.compile(r'"[=+]?[fhlnr]"\s*(?=\()')
WGMMA = re.compile(
    r"wgmma\.mma_async\S*\.m64n(?P<width>\d+)k\S*\.(?P<kind>\w+) "
    r"\{(?P<sums>%0).*?\}, (?P<a>\{.*\}|%\d+), (?P<b>%\d+), p(?P<options>.*)"
)
KERNEL = re.compile(r'extern "C" __global__ void (?:__launch_bounds__\(.*?\)\s)?(\w+)\(const __grid_constant__ (\w+)')


def operands_in(constraints):
    """The C++ expressions, in the order of their numbers."""
    for match in CONSTRAINT.finditer(constraints):
        end = match.end() + 1
        while constraints.count("(", match.end(), end) > constraints.count(")", match.end(), end):
            end += 1
        yield constraints[match.end() : end]


def as_cpp(statement):
    """With the operands still as numbers."""
    if declared := re.fullmatch(r"\.reg \.(\w+) (\w+)", statement):
        return f"{'bool' if declared[1] == 'pred' else 'uint32_t'} {declared[2]};"
    if statement.startswith("again:"):
        return f"again: {as_cpp(statement.removeprefix('again: '))}"
    if statement == "bra again":
        return "{ emulator::poll(); goto again; }"
    if predicated := re.fullmatch(r"@(!?\w+) (.*)", statement):
        return f"if ({predicated[1]}) {as_cpp(predicated[2])}"
    if product := WGMMA.fullmatch(statement):
        return product_as_cpp(**product.groupdict())
    opcode, _, arguments = statement.partition(" ")
    name = re.sub(r"\W", "_", opcode)
    if not re.search(rf"\b{name}\b", own_files()["instructions.h"]):
        return f'emulator::fail("{opcode} is not emulated");'
    return f"instructions::{name}({re.sub(r'[][{}]|^_[,|]', '', arguments)});"


def product_as_cpp(width, kind, sums, a, b, options):
    in_registers = a.startswith("{")
    transposes = ["0"] * in_registers + options.split(", ")[3:]  # after an empty one and two signs
    left = f"0, {a}" if in_registers else f"{a}, {{}}"
    fields = f"emulator::{kind.upper()}, {width}, (float*)&{sums}, {left}, {b}, p", *transposes
    return f"emulator::start_product({{{', '.join(fields)}}});"


def translated(match):
    text, operands = "".join(re.findall(r'"([^"]*)"', match[1])), list(operands_in(match[2]))
    statements = filter(None, map(str.strip, text.removeprefix("{").removesuffix("}").split(";")))
    body = re.sub(r"%(\d+)", lambda number: operands[int(number[1])], " ".join(map(as_cpp, statements)))
    return f"{{ {'__label__ again; ' * ('again:' in text)}{body} }}"


@functools.cache
def own_files():
    return {path.name: path.read_text() for pattern in ("*.h", "*.cpp") for path in sorted(HERE.glob(pattern))}


def run_gcc(*arguments, text=None):
    done = subprocess.run(["g++", *FLAGS, *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]
    return done.stdout


def library_of(text, *options, mode=ctypes.RTLD_LOCAL):
    """Kept in attn's own cache of kernels."""
    identity = [each for name, each in own_files().items() if name.endswith(".h")], text, FLAGS, options
    path = disk_cache.path_of(identity, "so")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, path.name)
        if (kept := disk_cache.read(path)) is None:
            run_gcc(*options, "-shared", "-fPIC", f"-I{HERE}", "-o", built, "-x", "c++", "-", text=text)
            disk_cache.publish(path, built.read_bytes())
        else:
            built.write_bytes(kept)
        return ctypes.PyDLL(str(built), mode)  # which keeps the GIL, so that one launch runs at a time


@functools.cache
def runtime():
    sources = "".join(text for name, text in own_files().items() if name.endswith(".cpp"))
    library = library_of(sources, "-O3", mode=ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    return library


@functools.cache
def kernels_of(variant):
    """A library with `run_NAME(params)` for each kernel."""
    source = variant.source()
    with tempfile.TemporaryDirectory() as folder:
        for name, text in source.files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text)
        text = run_gcc("-E", "-P", f"-I{folder}", "-x", "c++", Path(folder, source.main))
    entries = (
        f'extern "C" void run_{name}(const void* p) {{ {name}(*(const {params}*)p); }}\n'
        for name, params in KERNEL.findall(text)
    )
    text = re.sub(
        r"extern __shared__ (\w+) (\w+)\[\];", r"\1* \2 = (\1*)emulator::shared();", ASM.sub(translated, text)
    )
    runtime()
    # Kernels of different variants have the same names.
    return library_of(
        f'#include "instructions.h"\n{text}{"".join(entries)}', "-Og", "-Wl,-Bsymbolic", "-fno-gnu-unique"
    )
