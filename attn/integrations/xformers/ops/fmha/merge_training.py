"""xformers' differentiable partial attention. attn's own partial attention and merge already have gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from attn import memory_efficient_attention_partial, merge_attentions
from attn.api.arguments import Bias, Op
from attn.ops.residual import residual_of, with_residual


class Partial:
    """Attention over some of the keys."""

    def __init__(self, out: Tensor, lse: Tensor) -> None:
        self._attn, self._lse = out, lse

    def is_bmghk(self) -> bool:
        return self._attn.ndim == 5

    def apply(self, fn: Callable[[Tensor], Tensor]) -> "Partial":
        """Maps the result through a function that picks or rearranges rows, and leaves the last dimension alone."""
        out = fn(self._attn)
        if out.shape[-1] != self._attn.shape[-1]:
            raise ValueError(
                f"fn must leave the head dim alone, but made {list(out.shape)} of {list(self._attn.shape)}"
            )

        def mapped(per_row: Tensor) -> Tensor:
            rows = fn(per_row.movedim(-1, 1).reshape(*self._attn.shape[:-1], 1))
            rows = rows if out.ndim == 3 else rows.squeeze(-1)
            return rows.movedim(1, -1).clone(memory_format=torch.contiguous_format)

        residual, complete = residual_of(self._lse)
        return Partial(out, with_residual(mapped(self._lse), None if residual is None else mapped(residual), complete))


def memory_efficient_attention_partial_autograd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Op = None,
    output_dtype: torch.dtype | None = None,
) -> Partial:
    """Attention over some of the keys, as a `Partial` for `merge_attentions_autograd`."""
    arguments = query, key, value, attn_bias, p, scale
    return Partial(*memory_efficient_attention_partial(*arguments, op=op, output_dtype=output_dtype))


def merge_attentions_autograd(*partials: Partial) -> Tensor:
    """Attention over the keys of all the partials."""
    if not partials:
        raise ValueError("merge_attentions_autograd needs at least one partial, and got none")
    return merge_attentions([part._attn for part in partials], [part._lse for part in partials], write_lse=False)[0]
