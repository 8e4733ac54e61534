"""Makes `import xformers` find this package."""

import importlib
import os
import pkgutil
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

from attn.integrations.xformers._absent import PACKAGE, absent_from, not_offered, public_name
from attn.integrations.xformers._diffusers import replace_backend_when_imported
from attn.ops import library

# Holds the distribution's metadata, and a module that installs the alias when it is imported.
SITE = str(Path(__file__).with_name("_site"))


def install() -> None:
    """Makes `import xformers` give attn's version of it, in this process and in those that `multiprocessing` starts.

    Call it before importing anything that looks for xformers. Calling it again does nothing.
    """
    package, present = sys.modules[PACKAGE], sys.modules.get("xformers")
    if present is package:
        return
    if present is not None:
        raise RuntimeError(
            f"xformers is already imported, as {present!r}: call attn.integrations.xformers.install() before that"
        )
    if "diffusers" in sys.modules and SITE not in sys.path:
        warnings.warn("diffusers has already looked for xformers: call install() before importing it", stacklevel=2)

    # All at once: importing xformers.ops.unbind later would put that module in the place of its function.
    for module in _public_modules(package):
        vars(module).setdefault("__getattr__", absent_from(module.__name__))
        vars(module).setdefault("__path__", [])  # or `from module import name` would swallow the reason
        sys.modules[public_name(module.__name__)] = module
    sys.meta_path.insert(0, _NothingElse())
    sys.path.insert(0, SITE)
    replace_backend_when_imported()
    # Policies for selective checkpointing name these ops, to keep attention from being recomputed.
    forward = library.forward_op.overloadpacket
    torch.ops.xformers_flash.flash_fwd = forward  # type: ignore[attr-defined]
    torch.ops.xformers.efficient_attention_forward_cutlass = forward  # type: ignore[attr-defined]


def run(arguments: Sequence[str]) -> NoReturn:
    """Becomes `python *arguments`, in which, as in the programs that it starts, `import xformers` installs the alias.

    It takes a new interpreter, since this one has imported torch, and programs set torch's variables before they do.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [SITE, os.environ.get("PYTHONPATH")]))}
    command = [sys.executable, *arguments]
    if os.name == "nt":  # whose exec does not wait
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _public_modules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", ())):
        if not child.name.startswith("_"):
            yield from _public_modules(importlib.import_module(f"{module.__name__}.{child.name}"))


class _NothingElse:
    """An import finder. All that we offer is loaded already, so whatever reaches it is missing."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if public_name(name).startswith("xformers.") and name not in sys.modules:
            raise ModuleNotFoundError(not_offered(name), name=public_name(name))
