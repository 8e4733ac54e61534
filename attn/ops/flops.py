"""FLOP counts for `torch.utils.flop_counter`. Like SDPA's, they give no discount for a band."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from attn.core.torch_private import dispatch_modes
from attn.ops.call import FLAT_FIELDS, unflatten


def _formula(key_products: int, value_products: int) -> Callable[..., int]:
    """Counts so many matrix products over the keys' features, and so many over the values'."""

    def count(*arguments: Any, out_val: Any = None) -> int:
        call = unflatten(arguments[-len(FLAT_FIELDS) :])
        mask = call.mask
        capacity = call.key.shape[1] if mask.block_tables is None else mask.block_tables.shape[1] * mask.page_size
        keys = min(mask.max_k or capacity, capacity) if mask.indices is None else mask.indices.shape[-1]
        features = key_products * call.query.shape[-1] + value_products * call.out_shape[-1]
        return 2 * math.prod(call.query.shape[:-1]) * keys * features

    return count


_FORMULAS = {
    "forward": _formula(1, 1),
    "forward_into": _formula(1, 1),
    "backward": _formula(3, 2),
    "tangent": _formula(3, 2),
}


def register() -> None:
    """Tells the FLOP counter about our ops, if the program has loaded it.

    Importing it would import Triton, so this runs on use. By then a running counter has copied the registry.
    """
    module = sys.modules.get("torch.utils.flop_counter")
    if module is None:
        return
    counters = [getattr(mode, "counter", None) for mode in dispatch_modes()]
    for owner in (module, *(counter for counter in counters if isinstance(counter, module.FlopCounterMode))):
        for name, formula in _FORMULAS.items():
            owner.flop_registry.setdefault(getattr(torch.ops.attn, name), formula)
