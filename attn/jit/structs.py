"""Packs C++ structs by their own declarations, so that a kernel's parameters are declared once.

It reads what those need: scalars, pointers, arrays and other structs, all declared above a struct's first method.
"""

import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from attn.core.bound import Bound, later

_SCALARS = {"char": "s", "int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "*": "Q"}
_DECLARATION = re.compile(r"(?:const )?(?:\w+::)?(\w+)(?:<\w+>)?(\W.*)", re.DOTALL)
_DECLARATOR = re.compile(r"\s*(\*?)\s*(\w+)(?:\[(\w+)\])?\s*")


class Type(NamedTuple):
    size: int
    alignment: int
    format: str = ""  # of a scalar, for `struct`
    members: Mapping[Any, tuple[int, "Type"]] = {}  # with their offsets: a struct's by name, and an array's by index

    def pack(self, values: Mapping[str, Any]) -> bytes:
        """Takes a dictionary for each struct and a list for each array. What is left out, or None, is zero."""
        formats, constant, position = "=", bytearray(), 0
        arguments: list[Any] = []
        for offset, format, value in sorted(self._leaves(values, 0), key=lambda leaf: leaf[0]):
            constant += bytes(offset - position)
            position = offset + struct.calcsize(format)
            if not isinstance(value, Bound):
                constant += struct.pack(f"={format}", value)
            elif any(constant):
                formats, arguments = f"{formats}{len(constant)}s{format}", [*arguments, bytes(constant), value]
                constant.clear()
            else:
                formats, arguments = f"{formats}{len(constant)}x{format}", [*arguments, value]
                constant.clear()
        constant += bytes(self.size - position)
        return later(struct.Struct(f"{formats}{len(constant)}s").pack, *arguments, bytes(constant))

    def _leaves(self, value: Any, offset: int) -> Iterator[tuple[int, str, Any]]:
        if value is not None and self.format:
            yield offset, self.format, value
        elif value is not None:
            for name, part in value.items() if isinstance(value, Mapping) else enumerate(value):
                own_offset, kind = self.members[name]
                yield from kind._leaves(part, offset + own_offset)


def declared(name: str, source: str, constants: Mapping[str, Any]) -> Type:
    """The struct of that name in `source`. The length of an array may be one of the `constants`."""
    if name in _SCALARS:
        return Type(size := struct.calcsize(_SCALARS[name]), size, _SCALARS[name])
    found = re.search(rf"^struct (?:alignas\((\d+)\) )?{name} {{(.*?)(?:\bDEV\b|\btemplate\b|}};)", source, re.S | re.M)
    if found is None:
        raise LookupError(f"there is no struct {name}")
    members, end, alignment = {}, 0, int(found[1] or 1)
    for field, kind in _fields(re.sub(r"//.*", "", found[2]), source, constants):
        members[field] = _rounded_up(end, kind.alignment), kind
        end, alignment = members[field][0] + kind.size, max(alignment, kind.alignment)
    return Type(_rounded_up(end, alignment), alignment, members=members)


def _fields(body: str, source: str, constants: Mapping[str, Any]) -> Iterator[tuple[str, Type]]:
    for statement in map(str.strip, body.split(";")):
        if not statement or statement.startswith("static "):
            continue
        type_name, declarators = _matched(_DECLARATION, statement)
        for declarator in declarators.split(","):
            star, field, length = _matched(_DECLARATOR, declarator)
            kind = declared(star or type_name, source, constants)
            yield field, kind if length is None else _array(kind, int(constants.get(length, length)))


def _array(element: Type, length: int) -> Type:
    if element.format == "s":
        return Type(length, 1, f"{length}s")
    members = {index: (index * element.size, element) for index in range(length)}
    return Type(length * element.size, element.alignment, members=members)


def _matched(pattern: re.Pattern[str], text: str) -> tuple[Any, ...]:
    if (match := pattern.fullmatch(text)) is None:
        raise SyntaxError(f"a parameter struct cannot declare {text!r}")
    return match.groups()


def _rounded_up(size: int, alignment: int) -> int:
    return size + -size % alignment
