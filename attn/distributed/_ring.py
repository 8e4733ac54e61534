"""The ring: queries stay where they are, and meet the keys of one rank after another.

Keys come straight from their owner and their gradients go straight back, with no relay through the ranks between.
So rows that a mask hides never travel, and gradients travel in the inputs' dtype while their sums stay in float32.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.core.problem import Outputs
from attn.distributed._geometry import overlap
from attn.distributed._link import Link, Shift, Tensors
from attn.distributed._schedule import Block, Schedule, Step
from attn.distributed._sharding import cut
from attn.ops import AttentionGradients, Call, passes, routes, sparing_sms
from attn.ops.layout import as_bghm


class Ring(NamedTuple):
    """Its calls hold this rank's shards, as [B, M, H, K], and the mask of the whole sequence."""

    link: Link
    schedule: Schedule
    spare_sms: int

    def attend(self, call: Call) -> Tensors:
        return _RingAttention.apply(self, call, *call.differentiable)

    def forward(self, call: Call) -> Outputs:
        opening, closing, remote = self.schedule
        steps = [opening._replace(blocks=opening.blocks + closing.blocks), *remote]
        softmax = _RunningSoftmax(call)
        keys: Tensors = call.key, call.value
        for step, following in zip(steps, [*remote, None], strict=True):
            wait = self.link.post([_fetch(call, following)] if following else [])
            with sparing_sms(self.spare_sms if following else 0):
                for block in step.blocks:
                    softmax.add(_block_call(call, block, keys), block.rows)
            keys = next(iter(wait()), ())
        return softmax.outputs._replace(out=softmax.outputs.out.to(call.out_dtype))

    def backward(self, call: Call, saved: Outputs, dout: Tensor, dlse: Tensor | None) -> AttentionGradients:
        """While a step computes, the keys of the next one come in and the gradients of the last one go home."""
        opening, closing, remote = self.schedule
        sums = _GradientSums(call, saved, dout.to(call.query.dtype), dlse)
        keys: Tensors = call.key, call.value
        owed: Tensors = ()
        steps = [opening, *remote, closing]
        for previous, step, following in zip([None, None, *remote], steps, [*remote, None, None], strict=True):
            shifts = [_fetch(call, following)] if following else []
            shifts += [Shift(-previous.distance, owed, len(previous.lent))] if previous else []
            wait = self.link.post(shifts)
            with sparing_sms(self.spare_sms if shifts else 0):
                owed = sums.add_step(step, keys)
            arrived = wait()
            if previous:
                sums.add_to_keys(previous.lent, arrived.pop())
            keys = arrived.pop() if following else (call.key, call.value)
        return sums.gradients()


def _fetch(call: Call, step: Step) -> Shift:
    return Shift(step.distance, (cut(call.key, step.lent), cut(call.value, step.lent)), len(step.borrowed))


def _block_call(call: Call, block: Block, keys: Tensors) -> Call:
    key, value = (cut(tensor, block.keys) for tensor in keys)
    mask = block.mask(call.mask, key.device)
    return call._replace(query=cut(call.query, block.rows), key=key, value=value, sinks=None, mask=mask)


def _rows_of(outputs: Outputs, rows: range) -> Outputs:
    statistics = (None if each is None else cut(each, rows, -1) for each in outputs[1:])
    return Outputs(cut(outputs.out, rows), *statistics)


class _RunningSoftmax:
    """The output and LSE over the keys met so far, in float32 at least."""

    def __init__(self, call: Call) -> None:
        self._sinks = call.sinks
        self._begun: list[range] = []
        self.outputs = passes.empty_outputs(self._widened(call))
        passes.fill_empty_rows(call, self.outputs)

    @staticmethod
    def _widened(call: Call) -> Call:
        """Asking for gradients brings the LSE's residual, without which parts under finfo.min weigh alike."""
        needs_gradient = call.needs_gradient or call.mask.bias is not None
        return call._replace(out_dtype=call.lse_dtype, needs_lse=True, needs_gradient=needs_gradient)

    def add(self, call: Call, rows: range) -> None:
        call, total = self._widened(call), _rows_of(self.outputs, rows)
        statistics: tuple[Tensor | None, ...]
        if any(overlap(rows, earlier) for earlier in self._begun):
            statistics = _merge_into(total, passes.run_forward(call))
        else:
            statistics = passes.run_forward(call._replace(sinks=self._sinks), total.out)[1:]
        for kept, new in zip(total[1:], statistics, strict=True):
            if kept is not None and new is not None:
                kept.copy_(new)
        self._begun.append(rows)


def _merge_into(total: Outputs, part: Outputs) -> tuple[Tensor, Tensor | None]:
    """Updates the output in one pass over memory, and returns the new LSE and its residual.

    Where neither has met a key, -inf - -inf gives NaN, which is put to 0. A real NaN lives on in the output.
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
    share = (new - old).sigmoid_().nan_to_num_(0)
    total.out.lerp_(part.out, share.mT.unsqueeze(-1))
    return lse, residual


class _GradientSums:
    """The gradients of this rank's inputs so far, in float32 at least."""

    def __init__(self, call: Call, saved: Outputs, dout: Tensor, dlse: Tensor | None) -> None:
        self._call, self._saved, self._dout, self._dlse = call, saved, dout, dlse
        self._dq, self._dk, self._dv = map(self._zeros, (call.query, call.key, call.value))
        bias = call.mask.bias
        self._dbias = self._zeros(bias) if bias is not None and call.needs_bias_gradient else None

    def add_step(self, step: Step, keys: Tensors) -> Tensors:
        """Returns the gradients of `keys` if they are borrowed."""
        if step.distance and [block.keys for block in step.blocks] == [range(len(step.borrowed))]:
            return self._add_block(step.blocks[0], keys)
        totals = tuple(map(self._zeros, keys)) if step.distance else (self._dk, self._dv)
        for block in step.blocks:
            _add_to_rows(totals, block.keys, self._add_block(block, keys))
        return tuple(total.to(keys[0].dtype) for total in totals) if step.distance else ()

    def add_to_keys(self, rows: range, parts: Tensors) -> None:
        _add_to_rows((self._dk, self._dv), rows, parts)

    def gradients(self) -> AttentionGradients:
        call, (out, lse, residual) = self._call, self._saved
        dq, dk, dv = (total.to(call.query.dtype) for total in (self._dq, self._dk, self._dv))
        dbias = None if self._dbias is None or call.mask.bias is None else self._dbias.to(call.mask.bias.dtype)
        if call.sinks is None or lse is None:
            return AttentionGradients(dq, dk, dv, dbias)
        delta = (self._dout.to(lse.dtype) * out).sum(-1, dtype=lse.dtype).mT
        delta = delta if self._dlse is None else delta - self._dlse
        residual = None if residual is None else as_bghm(residual)
        dsinks = passes.sinks_gradient(call.sinks, as_bghm(lse), residual, as_bghm(delta))
        return AttentionGradients(dq, dk, dv, dbias, dsinks)

    def _add_block(self, block: Block, keys: Tensors) -> Tensors:
        dlse = None if self._dlse is None else cut(self._dlse, block.rows, -1)
        saved, dout = _rows_of(self._saved, block.rows), cut(self._dout, block.rows)
        dq, dk, dv, dbias, _ = passes.run_backward(_block_call(self._call, block, keys), saved, dout, dlse)
        cut(self._dq, block.rows).add_(dq)
        if self._dbias is not None and dbias is not None:
            block.part_of(self._dbias).add_(dbias)
        return dk, dv

    def _zeros(self, like: Tensor) -> Tensor:
        return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _add_to_rows(totals: Tensors, rows: range, parts: Tensors) -> None:
    for total, part in zip(totals, parts, strict=True):
        cut(total, rows).add_(part)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, call: Call, *differentiable: Tensor | None) -> tuple[Tensor, Tensor | None]:
        outputs = ring.forward(call)
        ctx.ring = ring
        routes.save_call(ctx, call, outputs)
        return outputs.out, outputs.lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("attn has no second derivative: the ring cannot run with create_graph=True")
        call, saved = routes.saved_call(ctx)
        return None, None, *ctx.ring.backward(call, saved, torch.zeros_like(saved.out) if dout is None else dout, dlse)
