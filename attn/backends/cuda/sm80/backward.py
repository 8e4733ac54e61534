"""Launches the backward kernel."""

import dataclasses
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from attn.backends.base import Refusal
from attn.backends.cuda import block_lists, division, launch, params, row_passes
from attn.backends.cuda.division import Division
from attn.backends.cuda.sm80 import backward_tiles
from attn.backends.cuda.sm80.backward_tiles import MmaBackward
from attn.core.arithmetic import ceil_div
from attn.core.bound import run
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem

_SUMMED_ROWS = 8  # that lie together in dQ's sums


def refusals(problem: Problem, gradients: Gradients, deterministic: bool, capability: int) -> Iterator[Refusal]:
    if deterministic:
        yield Refusal("adds to dQ in no fixed order on this card")
    if backward_tiles.choose(params.features_of(problem), capability, gradients.dbias is not None, True) is None:
        yield Refusal("has too little shared memory on this card for these head dimensions and features together")
    yield from division.refusals(problem, gradients)


def backward(
    problem: Problem, saved: Outputs, output_gradients: OutputGradients, gradients: Gradients, capability: int
) -> None:
    block_keys = _variant(problem, saved, gradients, capability, shared_keys=False).block_keys
    launch_tiles = functools.partial(_launch, problem, saved, capability)
    division.divide(problem, output_gradients, gradients, block_keys, launch_tiles)


def _variant(problem: Problem, saved: Outputs, gradients: Gradients, capability: int, shared_keys: bool) -> MmaBackward:
    variant = backward_tiles.choose(params.features_of(problem), capability, gradients.dbias is not None, shared_keys)
    assert variant is not None
    return dataclasses.replace(variant, out_type=saved.out.dtype)


def _launch(
    problem: Problem,
    saved: Outputs,
    capability: int,
    output_gradients: OutputGradients,
    gradients: Gradients,
    divided: Division,
) -> None:
    query, key, value = problem[:3]
    batches, rows, groups, heads, head_dim = query.shape
    variant, dbias = _variant(problem, saved, gradients, capability, divided.shared_keys), gradients.dbias
    block_mask, lists = block_lists.list_blocks(problem, variant, variant.block_keys, variant.block_queries, True)
    summed_rows = ceil_div(batches * groups * heads * rows, _SUMMED_ROWS) * _SUMMED_ROWS
    dq_sums = {"data": query.new_empty(summed_rows * head_dim, dtype=torch.float32).data_ptr(), "rows": rows}
    bias_sums = None if dbias is None else dbias.new_zeros(*dbias.shape, dtype=torch.float32)
    counters = launch.tile_counters(problem, variant.features.listed)
    streamed_bytes = divided.streamed_bytes(problem)
    tensors = {"q": query, "k": key, "v": value, "dout": output_gradients.dout}
    fields = {
        **{name: params.strided(tensor) for name, tensor in tensors.items()},
        "bias": params.tiled_bias(problem, variant.features),
        "block_mask": block_mask,
        "schedule": params.schedule(problem, counters, divided.head_step, streamed_bytes, lists, divided.query_splits),
        "dk": params.strided(gradients.dk),
        "dv": params.strided(gradients.dv),
        "dq_sums": dq_sums,
        "dbias": None if bias_sums is None else params.strided(params.by_rows(bias_sums)),
        "split_queries": divided.split_queries(problem),
        **params.backward(problem, saved, gradients),
    }
    row_pass = row_passes.launcher(variant, problem, saved, output_gradients, gradients, sums=dq_sums)
    row_pass("attn_backward_start")
    launch.launch_persistent(variant, "attn_backward", problem, divided.tiles(problem, variant.block_keys), fields)
    row_pass("attn_backward_finish")
    if bias_sums is not None:
        run(Tensor.copy_, dbias, bias_sums)
