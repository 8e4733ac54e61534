"""FlashAttention-2's interface on attn's kernels. The public modules here are laid out like `flash_attn`'s own.

Import from this package in place of `flash_attn`, or call `install()` to make `import flash_attn` find it.
"""

from attn.integrations._absent import absent_from
from attn.integrations._alias import install_alias
from attn.integrations.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = "2.8.3"

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

__getattr__ = absent_from(__name__)


def install() -> None:
    """Makes `import flash_attn` give attn's version of it, in this process and in those that `multiprocessing` starts.

    Call it before importing anything that looks for FlashAttention. Calling it again does nothing.
    """
    ops = [("flash_attn", "_flash_attn_forward"), ("flash_attn", "_flash_attn_varlen_forward")]
    install_alias(__name__, ops=ops, rest_from_installed=True)
