"""One write, with the kind of each field, and the views of it that the kernel and its twin in PyTorch receive."""

from collections.abc import Hashable
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from attn.core import kinds
from attn.core.bound import most
from attn.core.kinds import ANY_TENSOR, BOUND, KEYED, SMALL_TENSOR
from attn.core.records import replaceable

_Rows = Annotated[Tensor | None, kinds.tensor(lambda rows: kinds.tensor_class(rows, 1 if rows.ndim == 3 else 2))]
_Coefficients = Annotated[Tensor | None, kinds.tensor(lambda each: kinds.tensor_class(each, max(each.ndim - 1, 0)))]
_Table = Annotated[Tensor | None, ANY_TENSOR]


class Transfer(NamedTuple):
    """The query, key or value. In `five_dimensional` all four tensors are [batch or page, row, group, head, width]."""

    source: _Rows = None  # None if the write has no such part
    target: _Rows = None  # the query's output, or a cache of numbers or codes
    scale: _Coefficients = None  # for codes. Its width counts the groups, and its other sizes are full or 1.
    shift: _Coefficients = None
    # Whether the coefficients are written, rather than read. Before `five_dimensional`, whether they may be.
    fitted: Annotated[bool, KEYED] = False


class Destinations(NamedTuple):
    """Each token's slot and position, listed or following from its sequence. All are 1-D.

    Token i of the nq in sequence s is its key j = i + k_lengths[s] - nq. That is slot `k_starts[s] + j`, which
    must lie before `k_starts[s + 1]`, and unless positions are listed it is position `j + first_positions[s]`.
    A sequence of one token and no keys is an idle place in a batch of decodes, and like slot -1 stores nothing.
    """

    slots: _Table = None
    positions: _Table = None
    q_starts: _Table = None
    k_starts: _Table = None
    k_lengths: _Table = None
    first_positions: _Table = None


@replaceable
class Rotation(NamedTuple):
    """A `Rope`'s fields, for the query and the key."""

    frequencies: Annotated[Tensor | None, SMALL_TENSOR] = None
    interleaved: Annotated[bool, KEYED] = False
    first_feature: Annotated[int, KEYED] = 0
    magnitude: Annotated[float, BOUND] = 1.0


@replaceable
class Job(NamedTuple):
    query: Transfer
    key: Transfer
    value: Transfer
    places: Destinations
    rotation: Rotation


def token_shape(tokens: Tensor) -> tuple[int, ...]:
    return tokens.shape[: 1 if tokens.ndim == 3 else 2]


def relations_of(job: Any) -> Hashable:
    """What the checks read that the classes of the fields do not tell."""
    query, key, value, (slots, positions, *_), rotation = job
    tokens = token_shape(key.source)
    count = tokens[0] if len(tokens) == 1 else tokens[0] * tokens[1]
    tensors = *query[:4], *key[:4], *value[:4], rotation.frequencies
    return (
        query.source is None or (token_shape(query.source) == tokens and query.target.shape == query.source.shape),
        value.source is None
        or (token_shape(value.source) == tokens and value.target.shape[:2] == key.target.shape[:2]),
        slots is None or slots.numel() == count,
        positions is None or positions.numel() == count,
        torch.is_grad_enabled() and tuple([each.requires_grad for each in tensors if each is not None]),
    )


def without_expanded_heads(transfer: Transfer) -> Transfer:
    """In xformers' GQA, the tokens and the cache are both one head, expanded."""
    source, target, *_ = transfer
    if source is None or target is None or source.stride(-2) != 0 or target.stride(-2) != 0:
        return transfer
    narrowed: Any = [each if each is None or each.ndim < 2 else each.narrow(-2, 0, 1) for each in transfer[:4]]
    return Transfer._make([*narrowed, transfer.fitted])


def five_dimensional(transfer: Transfer) -> Transfer:
    source, target, scale, shift, fitted = transfer
    if source is None or target is None:
        return transfer

    def widened(tensor: Any, rank: int) -> Any:
        if tensor is None:
            return None
        for dim in [0] * (max(rank, 4) - tensor.ndim) + [2] * (rank < 5):
            tensor = tensor.unsqueeze(dim)
        return tensor

    rank = target.ndim
    target, scale, shift = (widened(each, rank) for each in (target, scale, shift))
    fitted = fitted and _has_own_for_each_slot(target, scale)
    return Transfer(widened(source, source.ndim), target, scale, shift, fitted)


def _has_own_for_each_slot(codes: Any, scale: Any) -> bool:
    return not any(
        most(codes.shape[axis]) > 1 and (scale.shape[axis] == 1 or scale.stride(axis) == 0) for axis in (0, 1)
    )
