"""Makes `import NAME` give `attn.integrations.NAME`, for a library that attn stands in for."""

import importlib
import importlib.util
import os
import pkgutil
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from attn.integrations._absent import absent_from, not_offered, public_name


def site_of(library: str) -> str:
    """A directory for `sys.path`, with the library's metadata and a module that installs its alias when imported."""
    return str(Path(__file__).with_name("_sites") / library)


def install_alias(
    package: str,
    *,
    also: Mapping[str, ModuleType] | None = None,
    ops: Sequence[tuple[str, str]] = (),
    rest_from_installed: bool = False,
) -> None:
    """Gives `package` and its public modules the library's names.

    Args:
        also: Top-level names that the library has besides its own.
        ops: The library's forward ops, as (namespace, name). Policies for selective checkpointing name them, to keep
            attention from being recomputed.
        rest_from_installed: Modules that we lack come from a real installation, if there is one.
    """
    library = public_name(package)
    tops, site = {library: sys.modules[package], **(also or {})}, site_of(library)
    if all(sys.modules.get(name) is module for name, module in tops.items()):
        return
    for name, module in tops.items():
        if (present := sys.modules.get(name)) not in (None, module):
            raise RuntimeError(f"{name} is already imported, as {present!r}: call {package}.install() before that")
    if "diffusers" in sys.modules and site not in sys.path:
        warnings.warn(f"diffusers has already looked for {library}: call install() before importing it", stacklevel=3)

    # All at once: importing xformers.ops.unbind later would put that module in the place of its function.
    for module in _public_modules(tops[library]):
        vars(module).setdefault("__getattr__", absent_from(module.__name__))
        vars(module).setdefault("__path__", [])  # or `from module import name` would swallow the reason
        sys.modules[public_name(module.__name__)] = module
    sys.modules.update(tops)
    sys.meta_path.insert(0, _TheRest(library, rest_from_installed))
    sys.path.insert(0, site)
    for namespace, name in ops:
        setattr(getattr(torch.ops, namespace), name, torch.ops.attn.forward)


def _public_modules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", ())):
        if not child.name.startswith("_"):
            yield from _public_modules(importlib.import_module(f"{module.__name__}.{child.name}"))


@dataclass
class _TheRest:
    """An import finder. All that we offer is loaded already, so we lack whatever reaches it."""

    library: str
    from_installed: bool

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        public = public_name(name)
        if not public.startswith(f"{self.library}.") or name in sys.modules:
            return None
        if name != public and PathFinder.find_spec(name, path):  # a private module of ours
            return None
        folders = [os.path.join(entry, *public.split(".")[:-1]) for entry in sys.path]
        if self.from_installed and (spec := PathFinder.find_spec(public, folders)):
            return spec
        # A program that only asks whether a module exists expects None, and one that imports it deserves the reason.
        if sys._getframe(2).f_globals is vars(importlib.util):
            return None
        raise ModuleNotFoundError(not_offered(name), name=public)
