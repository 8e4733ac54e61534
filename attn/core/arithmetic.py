"""Integer arithmetic for the host. Triton kernels have `tl.cdiv`."""

from collections.abc import Sequence

import torch


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """With `|`, a size that depends on data need only be known to pass one of the two tests."""
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all((size == 1) | (size == full) for size, full in sizes)


# Neither compares symbolic sizes. Dynamo sees to that for the builtins, and in torch 2.11 cannot give `sym_min` ints.
def smaller(first: int, second: int) -> int:
    return min(first, second) if torch.compiler.is_dynamo_compiling() else torch.sym_min(first, second)


def larger(first: int, second: int) -> int:
    return max(first, second) if torch.compiler.is_dynamo_compiling() else torch.sym_max(first, second)
