"""Steers Triton's kernels round a fault in the ptxas that it ships, on Hopper.

Triton makes a `wgmma` descriptor by adding a 64-bit constant, whose upper word is the tile's format, to its address.
Where tiles of two formats take turns at one address, as K and a narrower V may, ptxas 12.8 can lose that address, and
the product reads other memory. Such a kernel is compiled again, with those descriptors made a word at a time.

Triton 3.6 and 3.7 ship that ptxas. This file can go once 3.8, which ships a later one, is the oldest that attn takes.
"""

import collections
import contextlib
import hashlib
import re
from collections.abc import Callable
from typing import Any

import triton
from triton.runtime.cache import get_cache_manager

from attn.backends.triton.common.numerics import INTERPRETED

# As Triton 3.6 and 3.7 write it. Later ones ship a later ptxas, and are left alone.
_ADDRESS = re.compile(r"bfe\.u32\s+(%r\d+), %r\d+, 4, 14;")
_WIDENED = re.compile(r"cvt\.u64\.u32\s+(%rd\d+), (%r\d+);")
_DESCRIPTOR = re.compile(r"(add\.s|or\.b)64\s+(%rd\d+), (%rd\d+), (-?\d{11,});")


def entry_point(function: Callable[..., None]) -> Any:
    """`triton.jit`, for a kernel that is launched and multiplies tiles."""
    return triton.jit(function) if INTERPRETED else _Kernel(function)


class _Kernel(triton.JITFunction):
    def create_binder(self) -> Any:
        binder = super().create_binder()  # sets `compile`, for each device anew
        self.compile = _compile
        return binder


def _compile(source: Any, target: Any, options: dict[str, Any], **others: Any) -> Any:
    def compiled(changes: dict[str, str], **knobs: bool) -> Any:
        with triton.knobs.compilation.scope() if knobs else contextlib.nullcontext():
            for name, value in knobs.items():
                setattr(triton.knobs.compilation, name, value)
            return triton.compile(source, target=target, options=options | changes, **others)

    kernel = compiled({})
    if target.arch != 90:
        return kernel
    if "ptx" not in kernel.asm:  # TRITON_STORE_BINARY_ONLY is set, or was when it was cached
        kernel = compiled({}, store_binary_only=False, always_compile=True)
    mended = with_plain_descriptors(kernel.asm["ptx"])
    if mended == kernel.asm["ptx"]:
        return kernel
    path = get_cache_manager(hashlib.sha256(mended.encode()).hexdigest()).put(mended, "mended.ptx")
    # TRITON_KERNEL_OVERRIDE would have the file ignored.
    return compiled({"ir_override": path}, override=False, store_binary_only=False)


def with_plain_descriptors(ptx: str) -> str:
    narrow = set(_ADDRESS.findall(ptx))
    addresses = {wide for wide, word in _WIDENED.findall(ptx) if word in narrow}
    formats = collections.defaultdict(set)
    for _, _, address, constant in _DESCRIPTOR.findall(ptx):
        formats[address].add(int(constant) >> 32)

    def by_words(match: re.Match[str]) -> str:
        operation, descriptor, address, constant = match.groups()
        if address not in addresses or len(formats[address]) == 1:
            return match[0]
        upper, lower = divmod(int(constant) % (1 << 64), 1 << 32)
        # 14 bits of address never carry into the upper word.
        word = f".reg .b32 lower; cvt.u32.u64 lower, {address}; {operation}32 lower, lower, {lower};"
        return f"{{ {word} mov.b64 {descriptor}, {{lower, {upper}}}; }}"

    return _DESCRIPTOR.sub(by_words, ptx)
