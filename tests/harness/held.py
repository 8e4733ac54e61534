"""What the package holds on to between calls. Caches are found by search, so that a new one is not overlooked."""

import collections
import gc
import sys
import weakref

import torch

_CONTAINERS = (dict, set, list, collections.deque, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)


def _namespaces():
    """The loaded modules of the package and their classes, by name."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "attn":
            yield name, module
            classes = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == name]
            yield from ((f"{name}.{each.__name__}", each) for each in classes)


def _entries(thing):
    if isinstance(thing, (*_CONTAINERS, weakref.WeakSet)):
        return len(thing)
    if hasattr(type(thing), "cache_info"):
        info = thing.cache_info()
        return info.currsize if info.maxsize is None else None  # functools keeps the others within their bounds
    if any(kind.__name__ == "JITFunction" for kind in type(thing).__mro__):
        return sum(len(kernels) for kernels, *_ in thing.device_caches.values())
    return None


def cache_sizes():
    """The entries of each global container and unbounded memo, and the compiled variants of each Triton kernel."""
    return {
        f"{owner}.{name}": entries
        for owner, namespace in _namespaces()
        for name, thing in list(vars(namespace).items())
        if not name.startswith("__") and (entries := _entries(thing)) is not None
    }


def shrink_caches(monkeypatch, capacity):
    """Lowers every stated limit, so that a short run overflows it many times."""
    for _, namespace in _namespaces():
        if "CAPACITY" in vars(namespace):
            monkeypatch.setattr(namespace, "CAPACITY", capacity)


def live_tensors():
    gc.collect()
    return sum(type(thing) is torch.Tensor for thing in gc.get_objects())
