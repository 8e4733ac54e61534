"""`Call`: validated arguments in the caller's layout, and the flat form in which they cross a torch op.

The ops' schemas, the cache's key, what autograd saves and what vmap slices all follow from the fields of `Call` and
`MaskSpec`, so a new tensor or option needs only a new field.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from attn.core import kinds
from attn.core.kinds import BOUND, KEYED, SCALE, SMALL_TENSOR
from attn.core.mask import MaskSpec
from attn.core.quantized import features_in
from attn.core.records import replaceable
from attn.scores.expression import SCORE_MOD, ScoreMod, parse


def _key_class(key: Tensor, query: Tensor, page_size: int) -> Hashable:
    shape = key.shape
    return kinds.tensor_class(key, 2, shape[1] == page_size if page_size else shape[0] == query.shape[0])


def _value_class(value: Tensor, key: Tensor) -> Hashable:
    shape, key_shape = value.shape, key.shape
    in_key = value.data_ptr() == key.data_ptr() and value.stride() == key.stride()
    return kinds.tensor_class(value, 2, (shape[0] == key_shape[0] and shape[1] == key_shape[1], in_key))


def _coefficients_class(coefficients: Tensor, key: Tensor) -> Hashable:
    """The last size counts the groups. A stride must fit 31 bits, in bytes, for the CUDA kernel to take it."""
    near = max(coefficients.stride(), default=0) < 1 << 29
    rows = kinds.compared(coefficients.shape[:-1], key.shape[:-1])
    return kinds.tensor_class(coefficients, max(coefficients.ndim - 1, 0), (rows, near))


def _rows_class(rows: Tensor, query: Tensor) -> Hashable:
    return kinds.tensor_class(rows, 2, rows.shape[:2] == query.shape[:2])


_Coefficients = Annotated[Tensor | None, kinds.tensor(_coefficients_class, "key")]
_Flag = Annotated[bool, KEYED]
_Name = Annotated[str | None, KEYED]
LIKE_QUERY = kinds.tensor(_rows_class, "query")


@replaceable
class Call(NamedTuple):
    query: Annotated[Tensor, kinds.tensor(lambda query: kinds.tensor_class(query, 2))]
    key: Annotated[Tensor, kinds.tensor(_key_class, "query", "page_size")]
    value: Annotated[Tensor, kinds.tensor(_value_class, "key")]
    sinks: Annotated[Tensor | None, SMALL_TENSOR]
    # Resolved inside the op, so that a compiled graph is not tied to one head dim.
    scale: Annotated[float | None, SCALE]
    softcap: Annotated[float | None, BOUND]
    p: Annotated[float, BOUND]
    seed: Annotated[Tensor | None, SMALL_TENSOR]  # None without dropout
    out_dtype: Annotated[torch.dtype, KEYED]
    forward_op: _Name
    backward_op: _Name
    needs_lse: _Flag
    needs_gradient: _Flag  # implies needs_lse
    needs_bias_gradient: _Flag
    batch_invariant: _Flag
    precision: _Name
    deterministic: Annotated[bool | None, KEYED]  # None follows torch's flag, as it stands when the pass runs
    # With a scale, `key` or `value` holds the codes of a QuantizedKV.
    key_scale: _Coefficients
    key_shift: _Coefficients
    value_scale: _Coefficients
    value_shift: _Coefficients
    # These two are last, since their parts take their place in the flat form.
    mask: MaskSpec
    score_mod: Annotated[ScoreMod | None, SCORE_MOD] = None

    @property
    def differentiable(self) -> tuple[Tensor | None, ...]:
        """The tensors that can have a gradient: those of `AttentionGradients`, the second bias, and the captured."""
        own = self.query, self.key, self.value, self.mask.bias, self.sinks, self.mask.second_bias
        return own if self.score_mod is None else (*own, *self.score_mod.tensors)

    @property
    def captured(self) -> tuple[Tensor, ...]:
        return () if self.score_mod is None else self.score_mod.tensors

    @property
    def learned(self) -> list[Tensor | None]:
        """The tensors that `score_mod` captures, with None for those that need no gradient."""
        if self.score_mod is None:
            return []
        return [
            each if self.score_mod.learned >> slot & 1 else None for slot, each in enumerate(self.score_mod.tensors)
        ]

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
    """What `attention_backward` returns. Each gradient has the shape and dtype of its input.

    `dbias` is None unless a tensor bias requires grad, and `dsinks` is None unless there are sinks.
    """

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None
    dsinks: Tensor | None = None


class AllGradients(NamedTuple):
    """Those of `AttentionGradients`, and one for each of `Call.learned`."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None
    dsinks: Tensor | None = None
    dcaptured: tuple[Tensor | None, ...] = ()


_OWN_FIELDS = Call._fields.index("mask")
_SCORE_FIELDS = _OWN_FIELDS + len(MaskSpec._fields)  # where they start
_SCORE_TYPES = {
    "score_expression": str | None,
    "score_integers": list[int] | None,  # after `ScoreMod.learned`: an op may have only 64 arguments
    "score_floats": list[float] | None,
    "captured": list[Tensor] | None,
}
_OWN_TYPES = dict(list(get_type_hints(Call).items())[:_OWN_FIELDS])
_FLAT_TYPES = _OWN_TYPES | get_type_hints(MaskSpec) | _SCORE_TYPES
_NO_SCORE_MOD = (None,) * len(_SCORE_TYPES)
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    bool: "bool",
    bool | None: "bool?",
    str | None: "str?",
    list[Tensor] | None: "Tensor[]?",
    list[int] | None: "SymInt[]?",
    list[float] | None: "float[]?",
    torch.dtype: "ScalarType",
}

FLAT_FIELDS = tuple(_FLAT_TYPES)
FLAT_SCHEMA = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in _FLAT_TYPES.items())
TENSOR_POSITIONS = tuple(i for i, kind in enumerate(_FLAT_TYPES.values()) if kind in (Tensor, Tensor | None))
MASK_TENSOR_POSITIONS = tuple(i - _OWN_FIELDS for i in TENSOR_POSITIONS if _OWN_FIELDS <= i < _SCORE_FIELDS)
DIFFERENTIABLE_POSITIONS = tuple(
    FLAT_FIELDS.index(name) for name in ("query", "key", "value", "bias", "sinks", "second_bias")
)
CAPTURED_POSITION = FLAT_FIELDS.index("captured")

tensors_of = operator.itemgetter(*TENSOR_POSITIONS)  # of a flat call, but for the captured


def flatten(call: Call) -> tuple[Any, ...]:
    if call.score_mod is None:
        return *call[:_OWN_FIELDS], *call.mask, *_NO_SCORE_MOD
    expression, tensors, numbers, learned = call.score_mod
    floats = [each for each in numbers if type(each) is float]
    integers = [learned, *[each for each in numbers if type(each) is not float]]
    return *call[:_OWN_FIELDS], *call.mask, expression.text, integers, floats or None, list(tensors) or None


def spread(call: Call) -> tuple[Any, ...]:
    """The flat form with the captured tensors at its end, for an autograd.Function, which cannot see into a list."""
    flat = flatten(call)
    return *flat[:CAPTURED_POSITION], None, *flat[CAPTURED_POSITION + 1 :], *call.captured


def unflatten(flat: Sequence[Any]) -> Call:
    """Undoes `flatten` or `spread`."""
    fields: tuple[Any, ...] = (*flat[:_OWN_FIELDS], MaskSpec(*flat[_OWN_FIELDS:_SCORE_FIELDS]))
    if flat[_SCORE_FIELDS] is None:
        return Call(*fields)
    text, (learned, *integers), floats, listed, *at_the_end = flat[_SCORE_FIELDS:]
    expression, by_type = parse(text), (iter(integers), iter(floats or ()))
    numbers = tuple([next(by_type[kind == "float"]) for kind in expression.number_types])
    return Call(*fields)._replace(score_mod=ScoreMod(expression, tuple(listed or at_the_end), numbers, learned))
