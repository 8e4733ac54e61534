"""`QuantizedOperands`: the quantization of a call with `precision=`, done once for any number of calls."""

import copy
import dataclasses
from typing import Any, Literal, overload

import torch
from torch import Tensor

from attn.api.arguments import Bias, Op, make_call
from attn.api.autocast import autocast_dtype
from attn.core import checks
from attn.core.blockscaled import KeyBlocks, Precision, QueryRows
from attn.core.mask import MAX_LENGTH, UNBOUNDED
from attn.core.storage import Unstorable
from attn.ops import Call, fp8_passes, layout, library


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedOperands(Unstorable):
    """Q, K and V in 8 bits, so that several calls with `precision=` can share one quantization.

        operands = QuantizedOperands.quantize(query, key, value, mask, precision="int8_fp8")
        out = operands.attend()

    It has its own copy of the mask, and keeps no reference to the tensors that it was made from. It cannot be pickled,
    and does not work under `torch.compile`.
    """

    precision: Precision
    _outlines: tuple[Tensor, Tensor, Tensor] = dataclasses.field(repr=False)
    _bias: Bias = dataclasses.field(repr=False)
    _op: Op = dataclasses.field(repr=False)
    _blocks: KeyBlocks = dataclasses.field(repr=False)
    _rows: QueryRows = dataclasses.field(repr=False)
    _most_queries: int = dataclasses.field(repr=False)

    _WHY_UNSTORABLE = "its layout is private to this release's kernels. Store query, key and value, and quantize again"

    @classmethod
    def quantize(
        cls, query: Tensor, key: Tensor, value: Tensor, attn_bias: Bias = None, *, precision: Precision, op: Op = None
    ) -> "QuantizedOperands":
        """Quantizes the operands of a `memory_efficient_attention` call, and raises what that call would."""
        checks.check_precision(precision)
        call = make_call(query, key, value, attn_bias, 0.0, None, op, None, None, None, False, precision=precision)
        blocks = fp8_passes.quantize_keys(_readable(call))
        outlines = _outline(call.query), _outline(call.key), _outline(call.value)
        # The blocks are laid out by the mask's lengths as they are now.
        rows = fp8_passes.quantize_queries(call, blocks)
        return cls(precision, outlines, copy.deepcopy(attn_bias), op, blocks, rows, _most_queries(call))

    def with_query(self, query: Tensor) -> "QuantizedOperands":
        """The same keys, values and mask, which are shared and not quantized again, with another query.

        Only the keys that the first query sees were kept. So a longer query that may see others raises ValueError, and
        a shorter one that sees fewer is rounded differently than in a call of its own.
        """
        call = self._call(query)
        if query.shape[1] > self._most_queries:
            raise ValueError(
                f"query has {query.shape[1]} rows, and may see keys that the mask hid from the {self._most_queries} "
                "that K and V were quantized for: give `quantize` the longest query"
            )
        rows = fp8_passes.quantize_queries(_readable(call), self._blocks)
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
        outputs = fp8_passes.attend(_readable(call, out), out, self._rows, self._blocks)
        return outputs.out if outputs.lse is None else (outputs.out, outputs.lse)

    @property
    def nbytes(self) -> int:
        """The memory that the codes and their scales take."""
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
        options = scale, self._op, output_dtype, softcap, sinks, needs_lse
        return make_call(query, key, value, self._bias, 0.0, *options, out=out, precision=self.precision)


def _readable(call: Call, out: Tensor | None = None) -> Call:
    if library.needs_op(call, out):
        raise NotImplementedError(
            "QuantizedOperands needs plain tensors, outside torch.compile and transforms; "
            "memory_efficient_attention(..., precision=...) works under those"
        )
    if layout.has_no_scores(call):
        raise ValueError(f"there is nothing to quantize: query is {list(call.query.shape)}, key {list(call.key.shape)}")
    return call


def _most_queries(call: Call) -> int:
    """Keys that no query sees are not kept, and more queries would reach further along one side of the band."""
    mask, queries, keys = call.mask, call.query.shape[1], call.key.shape[1]
    if mask.packed or (mask.left if mask.bottom_right else mask.right) >= UNBOUNDED:
        return MAX_LENGTH
    left_out = keys - queries - (mask.left - mask.offset if mask.bottom_right else mask.right + mask.offset)
    return MAX_LENGTH if left_out <= 0 and mask.offsets is None else queries


def _outline(tensor: Tensor) -> Tensor:
    """Has the tensor's shape, dtype, device and expanded heads, in the memory of one token."""
    expanded = tensor.ndim > 3 and tensor.stride(-2) == 0
    token = tensor[0, 0].narrow(-2, 0, 1) if expanded else tensor[0, 0]
    return tensor.new_empty(token.shape).expand(tensor.shape)
