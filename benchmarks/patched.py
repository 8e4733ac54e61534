"""Runs calls with some of attn's rules replaced."""

import contextlib
from collections.abc import Hashable
from typing import Any
from unittest import mock

from attn.core.prepared import CACHE


class Patched(contextlib.ContextDecorator):
    """A block or function under these patches. It keeps its own prepared launches, since their keys know no patch."""

    def __init__(self, *patches: Any) -> None:
        self._patches = patches
        self._prepared: dict[Hashable, Any] = {}

    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            for patch in (*self._patches, mock.patch.dict(CACHE, self._prepared, clear=True)):
                stack.enter_context(patch)
            self._undo = stack.pop_all()

    def __exit__(self, *_: object) -> None:
        self._prepared = dict(CACHE)
        self._undo.close()
