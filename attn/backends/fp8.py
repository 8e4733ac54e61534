"""What a backend offers for `precision=`, under the name `in_eight_bits`, and what all such backends share."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from attn.backends.base import Backend, Refusal
from attn.core import blockscaled
from attn.core.blockscaled import KeyBlocks, QueryRows
from attn.core.facts import Facts
from attn.core.mask import MaskSpec
from attn.core.problem import Outputs, Problem


class EightBitKernels(Protocol):
    def refusals(self, facts: Facts, forced: bool) -> Iterable[Refusal]:
        """What it has against the call, besides the backend's own refusals and those of `refusals` below."""

    def quantize_keys(self, key: Tensor, value: Tensor, mask: MaskSpec, blocks: KeyBlocks) -> None: ...

    def quantize_queries(self, query: Tensor, blocks: KeyBlocks, mask: MaskSpec, rows: QueryRows) -> None: ...

    def attend(self, problem: Problem, rows: QueryRows, blocks: KeyBlocks, outputs: Outputs) -> None:
        """Reads only the shapes of the problem's own Q, K and V."""


def kernels_of(backend: Backend) -> EightBitKernels | None:
    return getattr(backend, "in_eight_bits", None)


def refusals(backend: Backend, facts: Facts, forced: bool) -> Iterator[Refusal]:
    kernels = kernels_of(backend)
    if kernels is None:
        yield Refusal(f"has no kernel for precision={facts.precision!r}")
        return
    for width in dict.fromkeys((facts.head_dim, facts.value_dim)):
        if width not in blockscaled.HEAD_DIMS:
            yield Refusal(f"precision={facts.precision!r} takes head dimensions {blockscaled.HEAD_DIMS}, not {width}")
    unserved = {
        "a tensor bias": facts.bias_dtype is not None or facts.keep,
        "ALiBi": facts.alibi,
        "dropout": facts.dropout,
        "a QuantizedKV": facts.quantized,
        "paged keys": facts.page_size > 0,
        "sequences that may share keys": facts.keys_overlap and not facts.page_size,
    }
    yield from (Refusal(f"precision={facts.precision!r} does not take {what}") for what, met in unserved.items() if met)
    yield from kernels.refusals(facts, forced)


class QuantizingFirst(NamedTuple):
    """A forward pass from the caller's own tensors."""

    kernels: EightBitKernels
    precision: str

    def forward(self, problem: Problem, outputs: Outputs) -> None:
        query, key, value, mask = problem[:4]
        blocks = blockscaled.empty_key_blocks(key, value, mask, self.precision)
        rows = blockscaled.empty_query_rows(query, blocks.keys.dtype)
        self.kernels.quantize_keys(key, value, mask, blocks)
        self.kernels.quantize_queries(query, blocks, mask, rows)
        self.kernels.attend(problem, rows, blocks, outputs)
