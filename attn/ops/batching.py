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
        samples = _each_tensor(lambda tensor, dim: _samples_first(tensor, dim, info.batch_size), arguments, in_dims)
        flat = samples[-len(FLAT_FIELDS) :]
        # Tables, biases, sinks, dropout and score functions each tell batch elements apart, or sum over them.
        only_qkv = all(flat[position] is None for position in TENSOR_POSITIONS[3:])
        if only_qkv and flat[FLAT_FIELDS.index("score_expression")] is None:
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


def _each_tensor(change: Callable[[Tensor, Any], Tensor], argument: Any, dim: Any = None) -> Any:
    """Also those in lists. `dim` is shaped like the argument."""
    if not isinstance(argument, list | tuple):
        return change(argument, dim) if isinstance(argument, Tensor) else argument
    return [_each_tensor(change, *pair) for pair in zip(argument, dim or [None] * len(argument), strict=True)]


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
    def run(index: int) -> _Results:
        return op(*_each_tensor(lambda sample, _: sample[index], samples))

    runs = map(run, range(count))
    results = tuple(torch.stack(parts) for parts in zip(*runs, strict=True))
    return results, (0,) * len(results)


for _op in (forward_op, backward_op, tangent_op):
    torch.library.register_vmap(_op, _rule(_op), lib=LIBRARY)
torch.library.register_vmap(blockwise_op, _blockwise_rule, lib=LIBRARY)
