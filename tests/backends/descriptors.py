"""Finds `wgmma` instructions whose operand descriptors ptxas has garbled, by following constants through the SASS.

ptxas 12.8 can drop the instructions that start a descriptor. The product then reads the wrong shared memory, and
nothing else shows that short of running that very kernel. A sound descriptor's upper word is one of a few constants.
"""

import re

from tests.backends.triton_compile import inspected

UNSET, VARYING = "unset", "varying"
WORD = 0xFFFFFFFF
_LINE = re.compile(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+ )?\s*([A-Z][\w.]*)([^;]*);", re.MULTILINE)
_PLACE = re.compile(r"(U?R)(\d+)|\[R1(?:\+(0x\w+))?\]")  # a register, or a slot that one is spilled to
_COPY = re.compile(r"U?MOV|R2UR|CS2R|STL|LDL|IMAD\.(U32|MOV|X)")
_STRIDES = {1 << power for power in range(3, 9)}  # of eight rows, in units of 16 bytes


def garbled_products(cubin):
    found = []
    for function in inspected(cubin, "nvdisasm", "-c").split(".text.")[1:]:
        for name, operands, known in _products(_LINE.findall(function)):
            first = int(re.search(r"gdesc\[UR(\d+)", operands)[1])
            left_in_registers = _PLACE.match(operands.split(",")[1].strip())
            for low in [first + 2] if left_in_registers else [first, first + 2]:
                lower, upper = (known.get(("UR", low + step), UNSET) for step in (0, 1))
                if lower == UNSET or not isinstance(upper, int) or upper & 0x3FFFFFFF not in _STRIDES:
                    found.append(f"{name}{operands}: {lower}, {upper}")
    return found


def _products(lines):
    """Each product, with what the registers hold on every path to it."""
    places = {label: place for place, (label, *_) in enumerate(lines) if label}
    before, pending = {}, [(0, {})]
    while pending:
        place, known = pending.pop()
        while place < len(lines):
            label, guard, name, operands = lines[place]
            if label and place in before:
                known = {key: _either(value, known[key]) for key, value in before[place].items() if key in known}
                if known == before[place]:
                    break
            if label or "GMMA" in name:
                before[place] = dict(known)
            elif name.startswith("BRA"):
                pending.append((places[re.search(r"\.L_\w+", operands)[0]], dict(known)))
            else:
                for key, value in _results(known, name, operands.replace(".reuse", "").replace(" ", "").split(",")):
                    known[key] = _either(known.get(key, value), value) if guard else value
            if not guard and (name == "EXIT" or (name == "BRA" and "," not in operands)):
                break
            place += 1
    return [(*lines[place][2:], known) for place, known in before.items() if not lines[place][0]]


def _either(one, other):
    return one if one == other else _mixed([one, other])


def _mixed(values):
    return UNSET if UNSET in values else VARYING


def _key(operand, step):
    if match := _PLACE.fullmatch(operand):
        kind, number, offset = match.groups()
        return (kind, int(number) + step) if kind else ("stack", int(offset or "0", 16) // 4 + step)
    return None


def _value(known, operand, step):
    """Of word number `step`."""
    if re.fullmatch(r"[US]?RZ|-?0x\w+", operand):
        return 0 if operand.endswith("Z") else int(operand, 16) >> 32 * step & WORD
    if operand.startswith("-"):
        words = [_value(known, operand[1:], each) for each in range(step + 1)]
        if not all(isinstance(word, int) for word in words):
            return _mixed(words)
        return -sum(word << 32 * each for each, word in enumerate(words)) >> 32 * step & WORD
    return known.get(_key(operand, step), UNSET if operand.startswith("UR") else VARYING)


def _results(known, name, operands):
    if name.startswith(("SHFL", "LOP3", "ULOP3", "R2UR", "ATOM")) and re.fullmatch(r"U?P\w", operands[0]):
        operands = operands[1:]
    target, *sources = operands
    if not _key(target, 0) or name.startswith(("BAR", "WARPSYNC", "NANOSLEEP")):
        return []
    sources = [source for source in sources if not re.fullmatch(r"!?U?P\w", source)]
    if "WIDE" in name:  # two words, from factors of one
        return [(_key(target, step), _mixed([_value(known, x, 0) for x in sources])) for step in range(2)]
    words = 4 if re.search(r"\.(128|4)\b", name) else 2 if re.search(r"\.64|CS2R$", name) else 1
    return [(_key(target, step), _result(name, [_value(known, x, step) for x in sources])) for step in range(words)]


def _result(name, values):
    if values and _COPY.match(name) and not any(values[:-1]):
        return values[-1]
    if re.match(r"U?IADD3|VIADD$", name) and all(isinstance(value, int) for value in values):
        return sum(values) & WORD  # an address never carries into the upper word
    if "LOP3" in name and values[2:] == [0, 0x3C]:  # three of these XORs swap two registers
        terms = [value if isinstance(value, frozenset) else frozenset([value]) for value in values[:2]]
        left = terms[0] ^ terms[1]
        return next(iter(left)) if len(left) == 1 else left or VARYING
    return _mixed(values)
