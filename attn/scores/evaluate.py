"""A `ScoreMod` on a tile of scores, by torch. `indices` are b, h, i and j, and broadcast to the scores."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attn.core.scatter import add_at
from attn.core.torch_private import as_outside_an_op
from attn.scores.expression import FUNCTIONS, INDICES, Node, ScoreMod

# The functions that are beyond the kernels, by name. Each takes the five scalars, the tensors and the numbers.
BEYOND_KERNELS: dict[str, Callable[..., Any]] = {}
CHUNK = 1 << 16  # scores at once for those, since each may take a vector's memory

_BY_TORCH: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "neg", "abs", "div", "where", *FUNCTIONS)},
    **{name: getattr(operator, f"__{name}__") for name in ("lt", "le", "eq", "ne", "and", "or", "xor")},
    "min": torch.minimum,
    "max": torch.maximum,
    "quot": lambda first, second: torch.div(first, second, rounding_mode="trunc"),
    "shl": operator.lshift,
    "shr": operator.rshift,
    "not": operator.invert,
}


def modified(score_mod: ScoreMod, scores: Tensor, indices: Sequence[Tensor]) -> Tensor:
    expression = score_mod.expression
    if expression.beyond_kernels is None:
        value = _values(score_mod, scores, indices, expression.value)[expression.value]
        return torch.empty_like(scores).copy_(value)
    flat = [each.expand(scores.shape).flatten() for each in (scores, *indices)]
    chunks = zip(*[each.split(CHUNK) for each in flat], strict=True)
    with as_outside_an_op():
        return torch.cat([_replayed(score_mod, score_mod.tensors, *chunk) for chunk in chunks]).view(scores.shape)


def backpropagated(
    score_mod: ScoreMod,
    scores: Tensor,
    indices: Sequence[Tensor],
    dmodified: Tensor,
    seen: Tensor,
    dcaptured: Sequence[Tensor | None],
) -> Tensor:
    """The gradient of `scores`, which is 0 where they are not `seen`. Those of the tensors are added to `dcaptured`."""
    expression = score_mod.expression
    if expression.beyond_kernels is not None:
        return _by_autograd(score_mod, scores, indices, dmodified, seen, dcaptured)
    targets = {slot: each for slot, each in enumerate(dcaptured) if each is not None}
    loads = [
        (expression.nodes[load], by) for load, by in expression.dloads if expression.nodes[load].literal in targets
    ]
    wanted = [place for load, by in loads for place in (by, *load.operands)]
    values = _values(score_mod, scores, indices, expression.dscore, *wanted)
    for load, by in loads:
        target = targets[int(load.literal)]
        offsets = scores.new_zeros((), dtype=torch.int64)
        for index, stride in zip(
            _in_range(target, [values[each] for each in load.operands]), target.stride(), strict=True
        ):
            offsets = offsets + index * stride
        shares = torch.where(seen, dmodified * values[by], 0).sum_to_size(offsets.shape)
        add_at(target.view(-1), [offsets.flatten()], shares.flatten().to(target.dtype))
    return torch.where(seen, dmodified * values[expression.dscore], 0)


def _values(score_mod: ScoreMod, scores: Tensor, indices: Sequence[Tensor], *results: int) -> dict[int, Tensor]:
    """Each value is dropped after its last use, since it may be as large as the tile."""
    nodes, needed = score_mod.expression.nodes, score_mod.expression.needed_for(*results)
    last_uses = {operand: place for place in needed for operand in nodes[place].operands}
    inputs = dict(zip(("score", *INDICES), (scores, *indices), strict=True))
    values: dict[int, Tensor] = {}
    for place in needed:
        node = nodes[place]
        values[place] = _value(node, [values[each] for each in node.operands], score_mod, inputs)
        for operand in set(node.operands) - set(results):
            if last_uses[operand] == place:
                del values[operand]
    return values


def _value(node: Node, operands: list[Tensor], score_mod: ScoreMod, inputs: dict[str, Tensor]) -> Tensor:
    if node.op in _BY_TORCH:
        return _BY_TORCH[node.op](*operands)
    scores = inputs["score"]
    dtype = scores.dtype if node.type == "float" else getattr(torch, node.type)
    if node.op == "load":
        tensor = score_mod.tensors[int(node.literal)]
        return tensor[tuple(_in_range(tensor, operands))].to(dtype)
    if node.op in ("number", "constant"):
        value = score_mod.numbers[int(node.literal)] if node.op == "number" else node.literal
        return scores.new_full((), value, dtype=dtype)
    return (operands[0] if node.op == "cast" else inputs[node.op]).to(dtype)


def _in_range(tensor: Tensor, indices: list[Tensor]) -> list[Tensor]:
    pairs = zip(indices, tensor.shape, strict=True)
    return [index.long().clamp(-size, size - 1).remainder_(size) for index, size in pairs]


def _replayed(score_mod: ScoreMod, tensors: Sequence[Tensor], scores: Tensor, *indices: Tensor) -> Tensor:
    function = BEYOND_KERNELS.get(score_mod.expression.beyond_kernels or "")
    if function is None:
        raise NotImplementedError("this program's score_mod is beyond the kernels, and runs only where it was traced")

    def on_scalars(*inputs: Tensor) -> Tensor:
        return function(inputs, tensors, score_mod.numbers).reshape(()).to(scores.dtype)

    return torch.vmap(on_scalars)(scores, *[each.long() for each in indices])


def _by_autograd(
    score_mod: ScoreMod,
    scores: Tensor,
    indices: Sequence[Tensor],
    dmodified: Tensor,
    seen: Tensor,
    dcaptured: Sequence[Tensor | None],
) -> Tensor:
    seen = seen.expand(scores.shape)
    learned = {slot: each for slot, each in enumerate(dcaptured) if each is not None}
    chosen = [each.expand(scores.shape)[seen].split(CHUNK) for each in (dmodified, scores, *indices)]
    parts = []
    with as_outside_an_op(), torch.enable_grad():
        tensors = [each.detach().requires_grad_(slot in learned) for slot, each in enumerate(score_mod.tensors)]
        for upstream, chunk, *places in zip(*chosen, strict=True):
            leaves = [chunk.detach().requires_grad_(), *[tensors[slot] for slot in learned]]
            value = _replayed(score_mod, tensors, leaves[0], *places) + 0 * leaves[0].nan_to_num()
            dchunk, *others = torch.autograd.grad(value, leaves, upstream, materialize_grads=True)
            parts.append(dchunk)
            for target, gradient in zip(learned.values(), others, strict=True):
                target += gradient
    return torch.zeros_like(scores).masked_scatter_(seen, torch.cat(parts))
