"""A picture of a mask."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn.bias._base import AttentionBias, _CombinedBias
from attn.bias._checks import MaskError


def plot(attn_bias: AttentionBias | Tensor, shape: Sequence[int], *, ax: Any = None) -> Any:
    """Draws `attn_bias.materialize(shape)`, or its first batch element and head, and returns the matplotlib axes.

    Queries run down and keys across. Hidden keys are pale; the others are darker the more is added to their score.
    """
    if isinstance(attn_bias, Tensor):
        title, attn_bias = "tensor", _CombinedBias(None, (attn_bias,))
    elif isinstance(attn_bias, _CombinedBias):
        parts = [part for part in (attn_bias.mask, *attn_bias.terms) if part is not None]
        title = " + ".join(type(part).__name__ for part in parts)
    elif isinstance(attn_bias, AttentionBias):
        title = type(attn_bias).__name__
    else:
        raise MaskError(f"attn_bias must be a tensor or an AttentionBias, got {type(attn_bias).__name__}")
    dense = attn_bias.materialize(shape, dtype=torch.float32, device="cpu").detach()
    if not dense.numel():
        raise MaskError(f"shape {list(shape)} leaves nothing to draw")
    dense = dense[(0,) * (dense.ndim - 2)].double()

    try:
        from matplotlib import pyplot
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise ImportError("attn.bias.plot needs matplotlib: pip install matplotlib") from error
    ax = pyplot.subplots()[1] if ax is None else ax
    seen = dense[dense.isfinite()]
    top, spread = (float(seen.max()), float(seen.max() - seen.min())) if seen.numel() else (0.0, 0.0)
    # The scale overshoots at both ends, so that the faintest key still stands out from a hidden one.
    spread = spread or 1.0
    colours = pyplot.get_cmap("Blues").with_extremes(bad="#f2f2f2")
    ax.imshow(dense.numpy(), cmap=colours, vmin=top - 1.4 * spread, vmax=top + 0.2 * spread, interpolation="nearest")
    ax.set(title=title, xlabel="key", ylabel="query")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(nbins=4, integer=True))
    return ax
