"""xformers' attention interface on attn's kernels. The modules here are laid out like xformers' own.

Import from this package in place of `xformers`, or call `install()` to make `import xformers` find it.
"""

from attn.integrations.xformers import ops, version
from attn.integrations.xformers._absent import absent_from
from attn.integrations.xformers._alias import install
from attn.integrations.xformers.version import __version__

__all__ = ["__version__", "install", "ops", "version"]

_has_cpp_library = True  # ComfyUI reads it as "attention works"
__getattr__ = absent_from(__name__)
