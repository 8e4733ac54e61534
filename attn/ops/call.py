"""`Call`: validated arguments in the caller's layout, and the flat form in which they cross a torch op.

The ops' schemas, what autograd saves and what vmap slices all follow from the fields of `Call` and `MaskSpec`,
so a new tensor or option needs only a new field.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from attn.core.mask import MaskSpec
from attn.core.quantized import features_in


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None
    scale: float | None  # resolved inside the op, so that a compiled graph is not tied to one head dim
    softcap: float | None
    p: float
    seed: Tensor | None
    out_dtype: torch.dtype
    forward_op: str | None
    backward_op: str | None
    needs_lse: bool
    needs_gradient: bool  # implies needs_lse
    needs_bias_gradient: bool
    batch_invariant: bool
    precision: str | None
    # With a scale, `key` or `value` holds the codes of a QuantizedKV.
    key_scale: Tensor | None
    key_shift: Tensor | None
    value_scale: Tensor | None
    value_shift: Tensor | None
    mask: MaskSpec  # last, since its fields take its place in the flat form

    @property
    def differentiable(self) -> tuple[Tensor | None, ...]:
        """The tensors that can have a gradient, in the order of `AttentionGradients`, and the second bias."""
        return self.query, self.key, self.value, self.mask.bias, self.sinks, self.mask.second_bias

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.query.shape[:-1], features_in(self.value)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        batch, queries, *heads, _ = self.query.shape
        return (batch, *heads, queries) if heads else (batch, 1, queries)

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.float64 if self.query.dtype is torch.float64 else torch.float32


class AttentionGradients(NamedTuple):
    """Gradients, each with the shape and dtype of its input."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None
    dsinks: Tensor | None = None


_OWN_FIELDS = len(Call._fields) - 1
_FLAT_TYPES = {name: kind for name, kind in get_type_hints(Call).items() if name != "mask"} | get_type_hints(MaskSpec)
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str | None: "str?",
    torch.dtype: "ScalarType",
}

FLAT_FIELDS = tuple(_FLAT_TYPES)
FLAT_SCHEMA = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in _FLAT_TYPES.items())
TENSOR_POSITIONS = tuple(i for i, kind in enumerate(_FLAT_TYPES.values()) if kind in (Tensor, Tensor | None))
MASK_TENSOR_POSITIONS = tuple(i - _OWN_FIELDS for i in TENSOR_POSITIONS if i >= _OWN_FIELDS)
DIFFERENTIABLE_POSITIONS = tuple(
    FLAT_FIELDS.index(name) for name in ("query", "key", "value", "bias", "sinks", "second_bias")
)

# Each takes a flat call.
tensors_of = operator.itemgetter(*TENSOR_POSITIONS)
options_of = operator.itemgetter(*(i for i in range(len(FLAT_FIELDS)) if i not in TENSOR_POSITIONS))


def flatten(call: Call) -> tuple[Any, ...]:
    return *call[:_OWN_FIELDS], *call.mask


def unflatten(flat: Sequence[Any]) -> Call:
    fields: tuple[Any, ...] = (*flat[:_OWN_FIELDS], MaskSpec(*flat[_OWN_FIELDS:]))
    return Call(*fields)
