"""vmap rules for the ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attn.ops.blockwise import blockwise_op
from attn.ops.call import FLAT_FIELDS, TENSOR_POSITIONS
from attn.ops.library import LIBRARY, backward_op, forward_op
from attn.ops.tangent import tangent_op

_Results = tuple[Tensor, ...]


def _rule(op: Callable[..., _Results]) -> Callable[..., tuple[_Results, tuple[int | None, ...]]]:
    def rule(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[_Results, tuple[int | None, ...]]:
        samples = [
            _samples_first(argument, dim, info.batch_size) if isinstance(argument, Tensor) else argument
            for argument, dim in zip(arguments, in_dims, strict=True)
        ]
        flat = samples[-len(FLAT_FIELDS) :]
        # Tables, biases, sinks and dropout each tell batch elements apart, or sum over them.
        only_qkv = all(flat[position] is None for position in TENSOR_POSITIONS[3:])
        if only_qkv:
            return _as_one_batch(op, samples, flat[0].shape[:2])
        return _one_by_one(op, samples, info.batch_size)

    return rule


def _blockwise_rule(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[list[Tensor], list[int]]:
    def sample(argument: Any, dim: Any, index: int) -> Any:
        if isinstance(dim, list | tuple):
            return [sample(*pair, index) for pair in zip(argument, dim, strict=True)]
        return argument if dim is None else argument.select(dim, index)

    runs = [blockwise_op(*sample(arguments, in_dims, index)) for index in range(info.batch_size)]
    results = [torch.stack(parts) for parts in zip(*runs, strict=True)]
    return results, [0] * len(results)


def _samples_first(tensor: Tensor, dim: int | None, count: int) -> Tensor:
    return tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _as_one_batch(
    op: Callable[..., _Results], samples: list[Any], sizes: Sequence[int]
) -> tuple[_Results, tuple[int | None, ...]]:
    results = op(*[sample.flatten(0, 1) if isinstance(sample, Tensor) else sample for sample in samples])
    # A result with one dimension is a placeholder.
    return (
        tuple(result if result.ndim == 1 else result.unflatten(0, sizes) for result in results),
        tuple(None if result.ndim == 1 else 0 for result in results),
    )


def _one_by_one(op: Callable[..., _Results], samples: list[Any], count: int) -> tuple[_Results, tuple[int | None, ...]]:
    runs = [op(*[sample[i] if isinstance(sample, Tensor) else sample for sample in samples]) for i in range(count)]
    results = tuple(torch.stack(parts) for parts in zip(*runs, strict=True))
    return results, (0,) * len(results)


for _op in (forward_op, backward_op, tangent_op):
    torch.library.register_vmap(_op, _rule(_op), lib=LIBRARY)
torch.library.register_vmap(blockwise_op, _blockwise_rule, lib=LIBRARY)
