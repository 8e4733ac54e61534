"""Numbers that reach a kernel without Triton compiling a new one for their values."""

from typing import Any

import triton
import triton.language as tl

from attn.core.bound import Bound


class Unspecialised(Bound):
    """A bound number that is the same to Triton whatever its value: a float, or one that is hidden."""


def unspecialised(number: Any) -> Any:
    return Unspecialised("{}", number) if isinstance(number, Bound) else number


def hide(number: int) -> int:
    """Keeps a length from causing recompiles, since `do_not_specialize` does not reach into records.

    The result is never 1 or a multiple of 16, and always takes 64 bits.
    """
    return unspecialised(4 * number + ((1 << 34) + 2))


@triton.jit
def reveal(hidden: tl.tensor) -> tl.tensor:
    return (hidden >> 2).to(tl.int32)


@triton.jit
def reveal_wide(hidden: tl.tensor) -> tl.tensor:
    return (hidden >> 2) - (1 << 32)
