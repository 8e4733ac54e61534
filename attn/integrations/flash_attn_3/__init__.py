"""FlashAttention-3's interface on attn's kernels, in `flash_attn_interface`.

It has an alias of its own, since some programs that prefer it expect the (out, lse) that it used to return.
"""

from attn.integrations._absent import absent_from
from attn.integrations._alias import install_alias
from attn.integrations.flash_attn_3 import flash_attn_interface

__version__ = "3.0.0"

__all__ = ["flash_attn_interface"]

__getattr__ = absent_from(__name__)


def install() -> None:
    """Makes `import flash_attn_interface` and `import flash_attn_3` give attn's versions of them.

    Call it before importing anything that looks for FlashAttention-3. Calling it again does nothing.
    """
    also, ops = {"flash_attn_interface": flash_attn_interface}, [("flash_attn_3", "_flash_attn_forward")]
    install_alias(__name__, also=also, ops=ops, rest_from_installed=True)
