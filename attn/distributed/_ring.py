"""The ring: queries stay where they are, and meet the keys of one rank after another.

Keys come straight from their owner and their gradients go straight back, with no relay through the ranks between.
So rows that a mask hides never travel, and gradients travel in the inputs' dtype while their sums stay in float32.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.core.problem import Outputs
from attn.distributed._link import Link, Shift, Tensors
from attn.distributed._schedule import Block, RingStep, Schedule
from attn.distributed._sharding import cut
from attn.distributed._softmax import OnlineMerge, rows_of, runs_triton
from attn.ops import AttentionGradients, Call, passes, routes, sparing_sms
from attn.ops.layout import as_bghm
from attn.ops.residual import with_residual


class Ring(NamedTuple):
    """Its calls hold this rank's shards, as [B, M, H, K], and the mask of the whole sequence."""

    link: Link
    schedule: Schedule
    spare_sms: int

    def attend(self, call: Call) -> Tensors:
        out, lse, residual = _RingAttention.apply(self, call, *call.differentiable)
        return out, with_residual(lse, residual)

    def forward(self, call: Call) -> Outputs:
        opening, closing, remote = self.schedule
        steps = [opening._replace(blocks=opening.blocks + closing.blocks), *remote]
        softmax = OnlineMerge(call)
        keys: Tensors = call.key, call.value
        for step, following in zip(steps, [*remote, None], strict=True):
            wait = self.link.post([_fetch(call, following)] if following else [])
            with sparing_sms(self.spare_sms if following else 0):
                for block in step.blocks:
                    softmax.add(_block_call(call, block, keys), block.rows)
            keys = next(iter(wait()), ())
        return softmax.result(call.out_dtype)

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


def _fetch(call: Call, step: RingStep) -> Shift:
    return Shift(step.distance, (cut(call.key, step.lent), cut(call.value, step.lent)), len(step.borrowed))


def _block_call(call: Call, block: Block, keys: Tensors) -> Call:
    key, value = (cut(tensor, block.keys) for tensor in keys)
    mask = block.mask(call.mask, key.device)
    return call._replace(query=cut(call.query, block.rows), key=key, value=value, sinks=None, mask=mask)


class _GradientSums:
    """The gradients of this rank's inputs so far, in float32 at least."""

    def __init__(self, call: Call, saved: Outputs, dout: Tensor, dlse: Tensor | None) -> None:
        self._call, self._saved, self._dout, self._dlse = call, saved, dout, dlse
        self._dq, self._dk, self._dv = map(self._zeros, (call.query, call.key, call.value))
        bias = call.mask.bias
        self._dbias = self._zeros(bias) if bias is not None and call.needs_bias_gradient else None

    def add_step(self, step: RingStep, keys: Tensors) -> Tensors:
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
        saved, dout = rows_of(self._saved, block.rows), cut(self._dout, block.rows)
        arguments = passes.backward_arguments(_block_call(self._call, block, keys), saved, dout, dlse)
        dq, dk, dv, dbias, *_ = passes.run_backward(arguments)
        _add_to_rows((self._dq,), block.rows, (dq,))
        if self._dbias is not None and dbias is not None:
            block.part_of(self._dbias).add_(dbias)
        return dk, dv

    def _zeros(self, like: Tensor) -> Tensor:
        return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _add_to_rows(totals: Tensors, rows: range, parts: Tensors) -> None:
    for total, part in zip(totals, parts, strict=True):
        if part.dtype is not total.dtype and part.numel() and runs_triton(part.device):
            from attn.distributed._kernels import add_into

            add_into(cut(total, rows), part)
        else:
            cut(total, rows).add_(part)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, call: Call, *differentiable: Tensor | None) -> tuple[Tensor | None, ...]:
        outputs = ring.forward(call)
        ctx.ring = ring
        routes.save_call(ctx, call, outputs)
        if outputs.lse_residual is not None:
            ctx.mark_non_differentiable(outputs.lse_residual)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "the ring has no second derivative: with create_graph=True, use strategy='ulysses'"
            )
        call, saved = routes.saved_call(ctx)
        dout = torch.zeros_like(saved.out) if dout is None else dout
        gradients = ctx.ring.backward(call, saved, dout, dlse)
        if not ctx.needs_input_grad[-1]:
            return None, None, *gradients, None
        swapped = call._replace(mask=call.mask.with_biases_swapped())
        return None, None, *gradients, ctx.ring.backward(swapped, saved, dout, dlse).dbias
