"""`AttentionBias`, and what `+` and `&` make of biases and tensors."""

import copy
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.fx import Proxy

from attn.bias._checks import MaskError, refuse_causal_bias
from attn.bias._moving import Destination, moved
from attn.bias._render import render
from attn.bias._seqinfo import _SeqLenInfo
from attn.bias._terms import overlay
from attn.bias._tracing import call_hiding
from attn.core.mask import MaskSpec
from attn.core.symbolic import node_of

NO_MASK = MaskSpec()
Shape = tuple[int, ...]
_Bias = TypeVar("_Bias", bound="AttentionBias")

_ADD = (Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add, operator.add)
_AND = (Tensor.bitwise_and, Tensor.__and__, Tensor.__rand__, torch.bitwise_and, operator.and_)


class AttentionBias:
    """The base of every mask and bias.

    A subclass of your own needs only `materialize`. Attention then evaluates it at each call and adds the result
    to the scores, which takes memory quadratic in the length.
    """

    # Whether the class decides which keys a query sees. A combined bias has at most one such part.
    _is_mask: ClassVar[bool] = True
    # torch.autograd.gradcheck asks these of any argument with a `__torch_function__`.
    requires_grad = False
    layout = torch.strided

    def is_floating_point(self) -> bool:
        """False. `torch.autograd.gradcheck` asks this of its arguments."""
        return False

    is_complex = is_floating_point

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> Tensor:
        """The bias as a tensor of `shape` = (..., queries, keys), with -inf where a key is hidden. It is slow.

        For xformers' paged masks, `shape` ends in sequences * pages * page_size, and the result has a column for each
        row of the cache up to the last page in the table. A key that a sequence reaches twice gets log 2. For a paged
        `SequenceMask`, `shape` ends in the rows of the cache.
        """
        sizes = tuple(shape)
        if len(sizes) < 2:
            raise MaskError(f"shape must end in (queries, keys), got {sizes}")
        if not dtype.is_floating_point:
            raise MaskError(f"dtype must be a float dtype, got {dtype}")
        spec, sizes = self._dense_spec(sizes, dtype, device)
        check_sized(self, spec, sizes[0] if len(sizes) > 2 else 1, sizes[1:-2])
        return render(spec, sizes, self._dense_dtype(dtype), device)

    def to(self: _Bias, device: Destination) -> _Bias:
        """The same bias with its tensors on `device`. Given a dtype instead, it casts the float tensors alone."""
        twin = copy.copy(self)
        done: dict[int, Any] = {}  # What was shared stays shared.

        def move(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(move(item) for item in value)
            if not isinstance(value, Tensor | _SeqLenInfo | AttentionBias):
                return value
            if id(value) not in done:
                done[id(value)] = moved(value, device) if isinstance(value, Tensor) else value.to(device)
            return done[id(value)]

        vars(twin).update({name: move(value) for name, value in vars(self).items()})
        return twin

    def __add__(self, other: "AttentionBias | Tensor") -> "AttentionBias":
        if isinstance(other, Tensor) and not other.is_floating_point():
            raise MaskError(f"+ takes a float tensor, got {other.dtype}; use & for a bool tensor")
        return _combine(self, other) if isinstance(other, AttentionBias | Tensor) else NotImplemented

    def __and__(self, other: "AttentionBias | Tensor") -> "AttentionBias":
        if isinstance(other, Tensor) and other.dtype != torch.bool:
            raise MaskError(f"& takes a bool tensor, got {other.dtype}; use + for a float tensor")
        return _combine(self, other) if isinstance(other, AttentionBias | Tensor) else NotImplemented

    __radd__ = __add__
    __rand__ = __and__

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() and args and callable(args[0]):
            return call_hiding(AttentionBias, func, args, kwargs or {})
        # torch.compile sends any operator with a tensor operand here, whichever side the tensor is on.
        if len(args) == 2 and not kwargs:
            bias, other = args if isinstance(args[0], AttentionBias) else args[::-1]
            if func in _ADD:
                return bias.__add__(other)
            if func in _AND:
                return bias.__and__(other)
        return NotImplemented

    def __fx_create_arg__(self, tracer: Any) -> Any:
        return node_of(tracer, self)

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        """This bias for one call, checked against it. With no `device`, tables may lie anywhere."""
        raise NotImplementedError(f"{type(self).__name__} must define materialize")

    def _dense_spec(self, shape: Shape, dtype: torch.dtype, device: torch.device | str) -> tuple[MaskSpec, Shape]:
        """What `materialize` draws, and the shape of its result."""
        return self._spec(1, shape[-2], shape[-1], None), shape

    def _merged_with(self, other: Any) -> "AttentionBias | None":
        """One term that means both, if that is better made once than at each call."""
        return None

    def _dense_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def _evaluate(self, shape: Shape, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        """A user's `materialize`, with one column per row of K."""
        return self.materialize(shape, dtype=dtype, device=device)


def is_user_defined(bias: AttentionBias) -> bool:
    """Whether only its own `materialize` knows what `bias` means, whatever it inherits."""
    return type(bias).materialize is not AttentionBias.materialize


def check_derivable(bias: AttentionBias) -> None:
    """For the methods that make one mask from another's lengths."""
    if is_user_defined(bias):
        raise MaskError(f"a mask made from a {type(bias).__name__} would lose its materialize: add the two with +")


def tensor_spec(tensor: Tensor) -> MaskSpec:
    if type(tensor) is not Tensor:
        refuse_causal_bias(tensor)
    if tensor.dtype == torch.bool:
        return MaskSpec(keep=tensor)
    if not tensor.is_floating_point():
        raise MaskError(f"a tensor given as attn_bias must be float or bool, got {tensor.dtype}")
    return MaskSpec(bias=tensor)


@dataclass(eq=False)
class ALiBi(AttentionBias):
    """Subtracts `slope * distance` from each score, with no dense tensor.

    `slopes` is [heads] or [sequences, heads]. The distance is from the diagonal of the mask that this is added to,
    or from the bottom-right diagonal if there is none.
    """

    slopes: Tensor

    _is_mask: ClassVar[bool] = False

    def __post_init__(self) -> None:
        slopes = self.slopes
        if isinstance(slopes, Proxy):  # the call checks them
            return
        if not isinstance(slopes, Tensor):
            raise MaskError(f"slopes must be a float tensor, got {type(slopes).__name__}")
        if not slopes.is_floating_point() or slopes.ndim not in (1, 2):
            raise MaskError(
                f"slopes must be float, [heads] or [sequences, heads], got {slopes.dtype} {list(slopes.shape)}"
            )

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        return MaskSpec(slopes=self.slopes)


@dataclass(eq=False)
class _CombinedBias(AttentionBias):
    """A mask and the terms laid over it. They are summed at each call, so changes in place are seen."""

    mask: AttentionBias | None
    terms: tuple[AttentionBias | Tensor, ...]

    def _dense_spec(self, shape: Shape, dtype: torch.dtype, device: torch.device | str) -> tuple[MaskSpec, Shape]:
        spec, shape = (NO_MASK, shape) if self.mask is None else self.mask._dense_spec(shape, dtype, device)
        for term in self.terms:
            if isinstance(term, Tensor):
                layer = tensor_spec(term)
            elif is_user_defined(term):
                layer = tensor_spec(term._evaluate((*shape[:-1], term_columns(spec, shape[-1])), dtype, device))
            else:
                layer = term._dense_spec(shape, dtype, device)[0]
            spec = overlay(spec, layer)
        return spec, shape


def term_columns(spec: MaskSpec, k_len: int) -> int:
    """Under a paged mask a term's columns are positions in the sequence, not rows of the cache."""
    return k_len if spec.block_tables is None else spec.block_tables.shape[1] * spec.page_size


def terms_of(bias: Any) -> tuple[Any, ...]:
    """What a combined bias lays over its mask. Any other bias is its own only term."""
    return bias.terms if isinstance(bias, _CombinedBias) else (bias,)


def check_sized(bias: Any, spec: MaskSpec, batch: int, heads: Sequence[int]) -> None:
    """Refuses to give several sequences or heads a rule's pattern for the first, unless that was asked for."""
    unsized = "".join([getattr(term, "_unsized", "") for term in terms_of(bias)])
    sequences = batch if spec.q_starts is None else spec.q_starts.shape[0] - 1
    for index, keyword, count in (("b", "batch", sequences), ("h", "heads", math.prod(heads))):
        if index in unsized and count > 1:
            raise MaskError(
                f"the rule of attn_bias's FunctionMask reads `{index}`, but was evaluated for {index} = 0 alone: "
                f"make it with {keyword}={count}, or with {keyword}=1 if all are to share that pattern"
            )


def _with_term(terms: list[AttentionBias | Tensor], new: AttentionBias | Tensor) -> list[AttentionBias | Tensor]:
    for place, term in enumerate(terms):
        if isinstance(term, AttentionBias) and (merged := term._merged_with(new)) is not None:
            return [*terms[:place], merged, *terms[place + 1 :]]
    return [*terms, new]


def _combine(first: AttentionBias, second: AttentionBias | Tensor) -> _CombinedBias:
    refuse_causal_bias(second)
    masks: list[AttentionBias] = []
    terms: list[AttentionBias | Tensor] = []
    for operand in (first, second):
        if isinstance(operand, _CombinedBias):
            masks += [] if operand.mask is None else [operand.mask]
            for term in operand.terms:
                terms = _with_term(terms, term)
        elif isinstance(operand, AttentionBias) and operand._is_mask and not is_user_defined(operand):
            masks.append(operand)
        else:
            terms = _with_term(terms, operand)
    if len(masks) > 1:
        raise MaskError(
            f"cannot combine two masks, {type(masks[0]).__name__} and {type(masks[1]).__name__}; "
            "SequenceMask takes lengths and a window together"
        )
    return _CombinedBias(masks[0] if masks else None, tuple(terms))
