"""Reads AMDGCN assembly to learn which loads are in flight during the softmax.

Loads retire in order, and `s_waitcnt vmcnt(n)` waits for all but the newest n. Each instruction is traced to its
source through the chain of inlined calls in the comment of the `.loc` before it.
"""

import inspect
import re
from pathlib import Path
from typing import NamedTuple

import attn.backends.triton.rocm_qr

KERNEL_LINES = Path(inspect.getfile(attn.backends.triton.rocm_qr)).with_name("kernel.py").read_text().splitlines()
ROLES = {"request_keys(": "K", "load_slices(v_rows": "V", "advance_softmax(": "softmax"}
MEMORY_ACCESS = ("global_", "buffer_", "scratch_", "flat_")


class Instruction(NamedTuple):
    text: str
    role: str | None


class Flight(NamedTuple):
    """Load instructions in one step of a loop."""

    issued: int
    in_flight: int  # at the softmax's middle exponential


def flights(assembly, role):
    """A `Flight` of the "K" or "V" loads for each loop that holds a softmax."""
    return [_flight(loop, role) for loop in _loops(assembly) if _exponentials(loop)]


def _flight(loop, role):
    exponentials = _exponentials(loop)
    pending = []
    for text, source in loop[: exponentials[len(exponentials) // 2]]:
        if text.startswith(MEMORY_ACCESS):
            pending.append(source)
        elif wait := re.match(r"s_waitcnt .*vmcnt\((\d+)\)", text):
            del pending[: max(0, len(pending) - int(wait[1]))]
    issued = sum(text.startswith(MEMORY_ACCESS) and source == role for text, source in loop)
    return Flight(issued, pending.count(role))


def _exponentials(loop):
    return [place for place, (text, role) in enumerate(loop) if text.startswith("v_exp") and role == "softmax"]


def _loops(assembly):
    """Each loop's instructions from its header on. LLVM may lay a loop's last blocks out before its header."""
    loops, tails, current, role = {}, {}, [], None
    for line in map(str.strip, assembly.splitlines()):
        if block := re.match(r"(?:\.L(BB\w+):|; %bb\.\d+:)", line):
            if "Loop Header" in line:
                current = loops[block[1]] = []
            elif member := re.search(r"in Loop: Header=(\w+)", line):
                current = loops[member[1]] if member[1] in loops else tails.setdefault(member[1], [])
            else:
                current = []
        elif line.startswith(".loc"):
            role = _role(line)
        elif re.match(r"[a-z]", line):
            current.append(Instruction(line, role))
    return [loop + tails.get(header, []) for header, loop in loops.items()]


def _role(location):
    callers = re.findall(r"\bkernel\.py:(\d+)", location)
    statement = KERNEL_LINES[int(callers[-1]) - 1] if callers else ""
    return next((role for words, role in ROLES.items() if words in statement), None)
