"""xformers' attention interface on attn's kernels. The modules here are laid out like xformers' own.

Import from this package in place of `xformers`, or call `install()` to make `import xformers` find it.
"""

from attn.integrations._absent import absent_from
from attn.integrations._alias import install_alias
from attn.integrations.xformers import ops, version
from attn.integrations.xformers._diffusers import replace_backend_when_imported
from attn.integrations.xformers.version import __version__

__all__ = ["__version__", "install", "ops", "version"]

_has_cpp_library = True  # ComfyUI reads it as "attention works"
__getattr__ = absent_from(__name__)


def install() -> None:
    """Makes `import xformers` give attn's version of it, in this process and in those that `multiprocessing` starts.

    Call it before importing anything that looks for xformers. Calling it again does nothing.
    """
    install_alias(__name__, ops=[("xformers_flash", "flash_fwd"), ("xformers", "efficient_attention_forward_cutlass")])
    replace_backend_when_imported()
