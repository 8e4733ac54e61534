"""What the tile rules of both passes count with: a card's shared memory, and a thread's registers."""

from attn.backends.cuda.variants import Bias, Features
from attn.core.arithmetic import ceil_div
from attn.core.target import SHARED_BYTES

CAPABILITIES = (75, 80, 86, 87, 89, 120, 121)
WIDEST = 256
BOOKKEEPING_BYTES = 512  # the tile and the scheduler; the kernels assert that it is enough


def shared_room(capability: int, resident_blocks: int) -> int:
    """For each of a multiprocessor's blocks. From Ampere on, the driver keeps 1 KB beside each."""
    reserved = 1024 if capability >= 80 else 0
    return (SHARED_BYTES[capability] + reserved) // resident_blocks - reserved


def register_room(capability: int) -> int:
    """Of a thread's 255, for matrices. The rest hold addresses, counters and fragments, and on Turing, copies."""
    return 192 if capability >= 80 else 184


def tile_bytes(rows: int, columns: int) -> int:
    """Of a `SharedTile`."""
    swizzled = columns >= 16 and columns.bit_count() == 1
    row_bytes = 2 * columns if swizzled or columns == 0 else (columns // 8 | 1) * 16
    return ceil_div(rows * row_bytes, 128) * 128 + (0 if swizzled and columns >= 64 else 128)


def held_choices(width: int) -> list[int]:
    """The columns of an operand that may stay in registers, the most first."""
    return [width, *range((width - 1) // 16 * 16, -1, -16)]


def staging_registers(rows: int, columns: int, copiers: int) -> int:
    return 4 * ceil_div(rows, copiers // (columns // 8))


def work_on_scores(features: Features) -> float:
    """The registers that each score of a strip needs while it is worked on, besides its own."""
    functions = features.softcap or features.score_mod is not None
    terms = features.alibi or features.dropout or features.listed or features.key_keep
    return 1.0 * features.gathers + 0.5 * functions + 0.5 * (terms or features.bias is not Bias.NO_BIAS)
