"""`OnlineMerge`: the output and LSE over the keys that a rank has met so far, in float32 at least."""

import functools
import math

import torch
from torch import Tensor

from attn.backends.triton.common import availability
from attn.core.problem import Outputs
from attn.core.target import target_of
from attn.distributed._geometry import overlap
from attn.distributed._sharding import cut
from attn.ops import Call, passes
from attn.ops.preparing import empty_outputs, fill_empty_rows


class OnlineMerge:
    """Merging outputs is most of what a ring adds to its kernels' time, so on a GPU they are merged two at a time."""

    def __init__(self, call: Call) -> None:
        self._sinks = call.sinks
        self._begun: list[range] = []
        self._waiting: tuple[range, Tensor, Tensor] | None = None  # rows, a part's output and its share
        self._in_pairs = call.lse_dtype is torch.float32 and runs_triton(call.query.device)
        self._outputs = empty_outputs(_widened(call))
        fill_empty_rows(call.sinks, self._outputs)

    def add(self, call: Call, rows: range) -> None:
        """Runs `call`, whose queries are these rows."""
        call, total = _widened(call), rows_of(self._outputs, rows)
        if any(overlap(rows, earlier) for earlier in self._begun):
            part = passes.run_forward(call)
            share, lse, residual = _weigh(total, part)
            self._blend(rows, part.out, share.mT.contiguous().unsqueeze(-1))
        else:
            _, lse, residual = passes.run_forward(call._replace(sinks=self._sinks), total.out)
        for kept, new in ((total.lse, lse), (total.lse_residual, residual)):
            if kept is not None and new is not None:
                kept.copy_(new)
        self._begun.append(rows)

    def result(self, dtype: torch.dtype) -> Outputs:
        self._flush()
        return self._outputs._replace(out=self._outputs.out.to(dtype))

    def _blend(self, rows: range, out: Tensor, share: Tensor) -> None:
        if self._waiting is not None and self._waiting[0] == rows:
            from attn.distributed._kernels import blend_twice

            total, earlier, self._waiting = cut(self._outputs.out, rows), self._waiting[1:], None
            blend_twice(total, *earlier, out, share)
            return
        self._flush()
        self._waiting = rows, out, share
        if not self._in_pairs:
            self._flush()

    def _flush(self) -> None:
        if self._waiting is not None:
            (rows, out, share), self._waiting = self._waiting, None
            cut(self._outputs.out, rows).lerp_(out, share)


@functools.cache
def runs_triton(device: torch.device) -> bool:
    target = target_of(device)
    return target.is_gpu and not any(availability.machine_refusals(target))


def rows_of(outputs: Outputs, rows: range) -> Outputs:
    statistics = (None if each is None else cut(each, rows, -1) for each in outputs[1:])
    return Outputs(cut(outputs.out, rows), *statistics)


def _widened(call: Call) -> Call:
    return call._replace(out_dtype=call.lse_dtype, needs_lse=True)


def _weigh(total: Outputs, part: Outputs) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The part's share of both, and their LSE and its residual.

    Where neither has met a key, -inf - -inf gives a share of NaN, which is put to 0. A real NaN lives on in the output.
    """
    assert total.lse is not None and part.lse is not None
    old, new, residual = total.lse, part.lse, None
    if total.lse_residual is None or part.lse_residual is None:
        lse = torch.logaddexp(old, new)
    else:
        peak = torch.maximum(old, new).clamp_(min=torch.finfo(old.dtype).min)
        old, new = (old - peak) + total.lse_residual, (new - peak) + part.lse_residual
        above_peak = torch.logaddexp(old, new)
        lse = peak + above_peak
        residual = ((peak - lse) + above_peak).masked_fill_(lse == -math.inf, 0)
    return (new - old).sigmoid_().nan_to_num_(0), lse, residual
