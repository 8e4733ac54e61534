"""A stand-in for the cache folder of a library that cannot write to its own."""

import functools
import tempfile


def private_folder() -> str:
    """Lasts as long as the process. No other user can write to it, since code is loaded from there."""
    return _folder().name


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="attn-", ignore_cleanup_errors=True)
