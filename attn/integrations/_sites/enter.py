"""Replaces the module being imported from one of these directories, `name`, by the alias of its `library`.

It is run by its path, since `attn` itself may not be importable yet.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType


def enter(name: str, library: str) -> None:
    package = load(library)
    del sys.modules[name]
    package.install()


def load(integration: str) -> ModuleType:
    found = importlib.util.find_spec("attn")
    if found is None:  # a clone that is not installed, which the parent ran from
        sys.path.append(str(Path(__file__).parents[3]))
    elif found.submodule_search_locations is None:
        # Not an ImportError, which programs take to mean that they should do without the library.
        raise RuntimeError(f"{found.origin} hides the package attn: rename that file")
    return importlib.import_module(f"attn.integrations.{integration}")
