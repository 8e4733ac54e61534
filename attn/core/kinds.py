"""The kinds of field in a call's records. Each says what of a value goes into the key, and what host code gets back.

    keyed    the value itself
    classed  its class; the value is bound at launch
    bound    only whether there is one

A class holds all that the checks read as well as all that steers a choice. So a call whose key is known has passed
them, and one whose lengths disagree has a key of its own, and meets them.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.core.bound import Bound
from attn.core.bound_tensor import VECTOR_BYTES, BoundTensor
from attn.core.torch_private import is_zero_tensor

EXACT_UP_TO = 16  # longer lengths are classed by the next power of two
SMALLEST_LATE_SCALE = 1e-30  # below it a scale might round to 0 in float32, and meet a masked score of -inf
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
ON_AMD = bool(torch.version.hip)


class Kind(NamedTuple):
    """Neither function sees None, which is its own class."""

    classify: Callable[..., Hashable] | None  # of the value and then of the fields in `reads`; None keys the value
    restore: Callable[[Any, Bound], Any]  # from the class, and the way to the value at launch
    reads: tuple[str, ...] = ()


class Unreadable(TypeError):
    """A tensor whose values only torch's dispatcher can give."""


# What describing raises for such a tensor, or for an argument that is no tensor.
UNREADABLE = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


def any_lazy(tensors: Iterable[Tensor | None]) -> bool:
    """Torch may note that a tensor is negated, or zero, without writing it. Its dispatcher writes it for an op."""
    return any(each.is_neg() or is_zero_tensor(each) for each in tensors if each is not None)


def length_class(length: int) -> int:
    """A short length itself, or minus the power of two that holds it."""
    return length if length <= EXACT_UP_TO else -(1 << (length - 1).bit_length())


def restore_length(found: int, source: Bound) -> Any:
    return found if found >= 0 else Bound("{}", source, least=-found // 2 + 1, most=-found)


@functools.lru_cache(maxsize=1024)
def _layout_class(shape: tuple[int, ...], strides: tuple[int, ...], lengths: int) -> Hashable:
    """The first sizes are lengths, the others keyed. A stride is 0, 1, or minus the power of two that divides it."""
    sizes = *map(length_class, shape[:lengths]), *shape[lengths:]
    return sizes, tuple([each if each < 2 else -min(each & -each, VECTOR_BYTES) for each in strides])


def tensor_class(tensor: Tensor, lengths: int, relations: Hashable = None) -> Hashable:
    if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
        raise Unreadable
    if not (address := tensor.data_ptr()) and is_zero_tensor(tensor):
        raise Unreadable
    return (
        _layout_class(tensor.shape, tensor.stride(), lengths),
        tensor.dtype,
        tensor.device,
        address % VECTOR_BYTES,
        ON_AMD and tensor.untyped_storage().size() >= 1 << 31,
        relations,
    )


def restore_tensor(found: Any, source: Bound) -> BoundTensor:
    (sizes, steps), dtype, device, misalignment, huge_storage, relations = found
    shape = [restore_length(size, Bound("{}.shape", source)[dim]) for dim, size in enumerate(sizes)]
    strides = [
        step if step >= 0 else Bound("{}[{}]", Bound("{}.stride()", source), dim, least=2, multiple_of=-step)
        for dim, step in enumerate(steps)
    ]
    alignment = math.gcd(misalignment, VECTOR_BYTES)
    facts = {"huge_storage": huge_storage, "relations": relations}
    return BoundTensor(source, dtype, device, tuple(shape), tuple(strides), alignment, **facts)


def transposed(found: Any) -> Hashable:
    """From a tensor's class, that of its `transpose(1, 2)`."""
    layout, *rest = found
    return tuple([(each[0], each[2], each[1], *each[3:]) for each in layout]), *rest


def tensor(classify: Callable[..., Hashable], *reads: str) -> Kind:
    """`classify` gives a `tensor_class`."""
    return Kind(classify, restore_tensor, reads)


def compared(shape: tuple[int, ...], full: tuple[int, ...]) -> Hashable:
    """How the sizes of a tensor that broadcasts from the right stand to the `full` ones."""
    return tuple([(size > wanted) - (size < wanted) for size, wanted in zip(shape[::-1], full[::-1], strict=False)])


def _is_present(value: Any) -> bool:
    return True


KEYED = Kind(None, lambda value, source: value)
BOUND = Kind(_is_present, lambda present, source: source)
LENGTH = Kind(length_class, restore_length)
SCALE = Kind(
    lambda scale: scale > SMALLEST_LATE_SCALE,
    lambda positive, source: Bound("{}", source, least=2 * SMALLEST_LATE_SCALE if positive else -math.inf),
)
SMALL_TENSOR = tensor(lambda found: tensor_class(found, 0))
ANY_TENSOR = tensor(lambda found: tensor_class(found, found.ndim))
