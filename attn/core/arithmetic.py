"""Integer arithmetic for the host. Triton kernels have `tl.cdiv`."""

from collections.abc import Sequence


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """With `|`, a size that depends on data need only be known to pass one of the two tests."""
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all((size == 1) | (size == full) for size, full in sizes)
