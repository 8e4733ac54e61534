"""Integer arithmetic for the host. Triton kernels have `tl.cdiv`."""


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)
