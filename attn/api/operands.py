"""`QuantizedOperands`: the quantization of a call with `precision=`, done once for any number of calls."""

import dataclasses
from typing import Any, Literal, overload

import torch
from torch import Tensor

from attn import dispatch
from attn.api import checks
from attn.api.arguments import Bias, Op, make_call
from attn.api.autocast import autocast_dtype
from attn.backends.fp8 import EightBitKernels
from attn.core import blockscaled
from attn.core.blockscaled import KeyBlocks, Precision, QueryRows
from attn.core.problem import Problem
from attn.core.storage import Unstorable
from attn.core.target import target_of
from attn.ops import Call, layout, passes, routes


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedOperands(Unstorable):
    """Q, K and V in 8 bits, with the mask whose sequences they were scaled by. `quantize` makes one.

    It keeps no reference to the tensors that it was made from. A mask's tables must not change afterwards.
    """

    precision: Precision
    _outlines: tuple[Tensor, Tensor, Tensor] = dataclasses.field(repr=False)
    _bias: Bias = dataclasses.field(repr=False)
    _op: Op = dataclasses.field(repr=False)
    _blocks: KeyBlocks = dataclasses.field(repr=False)
    _rows: QueryRows = dataclasses.field(repr=False)

    _WHY_UNSTORABLE = "its layout is private to this release's kernels. Store query, key and value, and quantize again"

    @classmethod
    def quantize(
        cls, query: Tensor, key: Tensor, value: Tensor, attn_bias: Bias = None, *, precision: Precision, op: Op = None
    ) -> "QuantizedOperands":
        """Takes what `memory_efficient_attention` does, and raises what it would."""
        checks.check_precision(precision)
        call = make_call(query, key, value, attn_bias, 0.0, None, op, None, None, None, False, precision=precision)
        kernels, problem = _prepare(call)
        blocks = blockscaled.empty_key_blocks(problem.key, problem.value, problem.mask, precision)
        _launch(kernels.quantize_keys, call, problem.key, problem.value, problem.mask, blocks)
        outlines = _outline(call.query), _outline(call.key), _outline(call.value)
        return cls(precision, outlines, attn_bias, op, blocks, _quantized_queries(kernels, problem, call, blocks))

    def with_query(self, query: Tensor) -> "QuantizedOperands":
        """The same keys, values and mask, which are shared and not quantized again, with another query."""
        call = self._call(query)
        rows = _quantized_queries(*_prepare(call), call, self._blocks)
        return dataclasses.replace(self, _outlines=(_outline(call.query), *self._outlines[1:]), _rows=rows)

    @overload
    def attend(self, *, return_lse: Literal[False] = False, **options: Any) -> Tensor: ...

    @overload
    def attend(self, *, return_lse: Literal[True], **options: Any) -> tuple[Tensor, Tensor]: ...

    def attend(  # type: ignore[misc]
        self,
        *,
        scale: float | None = None,
        output_dtype: torch.dtype | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        return_lse: bool = False,
        out: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Gives, bit for bit, what `memory_efficient_attention` would with these options and this precision."""
        call = self._call(self._outlines[0], scale, output_dtype, softcap, sinks, bool(return_lse), out)
        kernels, problem = _prepare(call, out)
        if out is not None:
            passes.claim(out, *self._outlines, passes.side_inputs(call.mask, sinks))
        outputs = passes.empty_outputs(call, out)
        _launch(kernels.attend, call, problem, self._rows, self._blocks, layout.as_outputs(outputs))
        return outputs.out if outputs.lse is None else (outputs.out, outputs.lse)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self._rows, *self._blocks))

    def _call(
        self,
        query: Tensor,
        scale: float | None = None,
        output_dtype: torch.dtype | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        needs_lse: bool = False,
        out: Tensor | None = None,
    ) -> Call:
        _, key, value = self._outlines
        if (cast_to := autocast_dtype(key)) not in (None, key.dtype):
            raise ValueError(f"these operands were quantized from {key.dtype}, but autocast is set to {cast_to}")
        options = scale, self._op, output_dtype, softcap, sinks, needs_lse, out
        return make_call(query, key, value, self._bias, 0.0, *options, precision=self.precision)


def _prepare(call: Call, out: Tensor | None = None) -> tuple[EightBitKernels, Problem]:
    if routes.needs_op(call, out):
        raise NotImplementedError(
            "QuantizedOperands needs plain tensors, outside torch.compile and transforms; "
            "memory_efficient_attention(..., precision=...) works under those"
        )
    if layout.has_no_scores(call):
        raise ValueError(f"there is nothing to quantize: query is {list(call.query.shape)}, key {list(call.key.shape)}")
    problem = layout.forward_problem(call)
    out = problem.query if out is None else layout.as_bmghk(out)  # a new output is aligned if the query is
    facts = layout.facts_of(call, problem, out, target_of(call.query.device))
    return dispatch.eight_bit_kernels(facts, call.forward_op), problem


def _quantized_queries(kernels: EightBitKernels, problem: Problem, call: Call, blocks: KeyBlocks) -> QueryRows:
    rows = blockscaled.empty_query_rows(problem.query, blocks.keys.dtype)
    _launch(kernels.quantize_queries, call, problem.query, blocks, problem.mask, rows)
    return rows


def _launch(run: Any, call: Call, *arguments: Any) -> None:
    with torch.no_grad():
        passes.launch(run, call.query.device, target_of(call.query.device), *arguments)


def _outline(tensor: Tensor) -> Tensor:
    """Has the tensor's shape, dtype, device and expanded heads, in the memory of one token."""
    expanded = tensor.ndim > 3 and tensor.stride(-2) == 0
    token = tensor[0, 0].narrow(-2, 0, 1) if expanded else tensor[0, 0]
    return tensor.new_empty(token.shape).expand(tensor.shape)
