"""The three steps of a pass with `precision=`, each prepared alone, for `QuantizedOperands`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from attn import dispatch
from attn.backends.base import Fp8Kernels, Spec
from attn.core import blockscaled
from attn.core.blockscaled import KeyBlocks, QueryRows
from attn.core.prepared import CACHE, remember, restore
from attn.core.problem import Outputs
from attn.core.target import target_of
from attn.ops import layout, passes, preparing
from attn.ops.call import Call
from attn.ops.preparing import ForwardArguments, Key, passed

# Given the kernels and the spec, with blocks and rows that are passed to the launch.
_Step = Callable[[Fp8Kernels, Spec, KeyBlocks, QueryRows], None]


def quantize_keys(call: Call) -> KeyBlocks:
    return _run(_quantize_keys, "blocks", call)


def quantize_queries(call: Call, blocks: KeyBlocks) -> QueryRows:
    return _run(_quantize_queries, "rows", call, blocks=blocks)


def attend(call: Call, out: Tensor | None, rows: QueryRows, blocks: KeyBlocks) -> Outputs:
    if out is not None:
        passes.claim(out, call)
    return _run(_attend, "outputs", call, out, blocks, rows)


def _quantize_keys(kernels: Fp8Kernels, spec: Spec, blocks: KeyBlocks, rows: QueryRows) -> None:
    kernels.quantize_keys(spec.problem, blocks)


def _quantize_queries(kernels: Fp8Kernels, spec: Spec, blocks: KeyBlocks, rows: QueryRows) -> None:
    kernels.quantize_queries(spec.problem, blocks, rows)


def _attend(kernels: Fp8Kernels, spec: Spec, blocks: KeyBlocks, rows: QueryRows) -> None:
    kernels.attend(layout.with_converted_terms(spec.problem), rows, blocks, spec.outputs)


def _run(step: _Step, makes: str, call: Call, out: Any = None, blocks: Any = None, rows: Any = None) -> Any:
    key = Key(*passes.key_of(preparing.describe_forward(call, out), call.query))
    return (CACHE.get((step, key)) or remember((step, key), _prepare(step, makes, key))).run(call, out, blocks, rows)


def _prepare(step: _Step, makes: str, key: Key) -> preparing.Prepared:
    call, out = restore(ForwardArguments, key.classes)
    problem = layout.problem_of(call, key.spare_sms)
    blocks = blockscaled.empty_key_blocks(problem.key, problem.value, problem.mask, call.precision)
    rows = blockscaled.empty_query_rows(problem.query, blocks.keys.dtype)
    new = {"blocks": blocks, "rows": rows, "outputs": preparing.empty_outputs(call, out)}
    given = {name: passed(record, "results" if name == makes else name) for name, record in new.items()}
    spec = preparing.forward_spec(key, call, given["outputs"], target_of(call.query.device))
    implementation = dispatch.choose(spec)
    kernels, parameters = implementation.fp8, (*ForwardArguments._fields, "blocks", "rows")
    assert kernels is not None
    launches = dispatch.launches_of(implementation, spec)
    return preparing.traced(
        parameters, new[makes], call, lambda: step(kernels, spec, given["blocks"], given["rows"]), launches
    )
