"""`BoundTensor`: what host code sees of a tensor while it is traced. Its views cost a launch nothing."""

import dataclasses
import itertools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from attn.core.bound import Bound, Once, Symbolic, multiple_of
from attn.core.torch_private import empty_on_the_current_gpu

VECTOR_BYTES = 16  # the widest load, and the most alignment that any kernel asks for
FRESH_ALIGNMENT = 64  # of what torch's allocators return


@dataclasses.dataclass(frozen=True, eq=False)
class BoundTensor(Symbolic):
    """Has the few methods of a Tensor that host code uses. A step that is handed one gets the real view."""

    source: Bound  # the tensor that it is a view of
    dtype: torch.dtype
    device: torch.device
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    alignment: int = FRESH_ALIGNMENT  # of the source's address
    offset: int = 0  # from there, in elements
    is_view: bool = False
    huge_storage: bool = False  # on AMD, past the reach of a 32-bit offset
    relations: Any = None  # what its class says of it beside other fields

    @property
    def real(self) -> Bound:
        if not self.is_view:
            return self.source
        if not self.offset:
            return Bound("{}.as_strided({}, {})", self.source, self.shape, self.strides)
        template = "{0}.as_strided({1}, {2}, {0}.storage_offset() + {3})"
        return Bound(template, self.source, self.shape, self.strides, self.offset)

    @property
    def pointer(self) -> Bound:
        """Any tensor that starts at its first element."""
        return self.real if self.offset else self.source

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def data_ptr(self) -> Bound:
        skipped = self.offset * self.itemsize
        template = "{}.data_ptr() + {}" if skipped else "{}.data_ptr()"
        return Bound(template, self.source, skipped, multiple_of=math.gcd(self.alignment, skipped))

    def as_strided(self, shape: Any, strides: Any) -> "BoundTensor":
        return dataclasses.replace(self, shape=tuple(shape), strides=tuple(strides), is_view=True)

    def permute(self, *dims: int) -> "BoundTensor":
        return self.as_strided([self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims])

    def unsqueeze(self, dim: int) -> "BoundTensor":
        return self.as_strided((*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:]))

    def narrow(self, dim: int, start: int, length: Any) -> "BoundTensor":
        shape = list(self.shape)
        shape[dim] = length
        return dataclasses.replace(self.as_strided(shape, self.strides), offset=self.offset + start * self.strides[dim])

    def expand(self, *shape: Any) -> "BoundTensor":
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.as_strided(shape, [0] * (len(shape) - self.ndim) + own)

    def view(self, dtype: torch.dtype) -> "BoundTensor":
        assert dtype.itemsize == self.itemsize
        if dtype is self.dtype:
            return self
        return dataclasses.replace(self, source=Bound("{}.view({})", self.source, dtype), dtype=dtype)

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> "BoundTensor":
        return self._new("new_empty", shape, dtype or self.dtype)

    def new_zeros(self, *shape: Any, dtype: torch.dtype | None = None) -> "BoundTensor":
        return self._new("new_zeros", shape, dtype or self.dtype)

    def passed_as(self, source: Bound) -> "BoundTensor":
        """The same layout, for a tensor that reaches the launch as an argument."""
        return dataclasses.replace(self, source=source)

    def _new(self, method: str, shape: tuple[Any, ...], dtype: torch.dtype) -> "BoundTensor":
        sizes = "{}, " * len(shape) if shape else "(), "
        keyword = "" if dtype is self.dtype else "dtype={}"  # naming a dtype makes allocation slower
        source = Once(f"{{}}.{method}({sizes}{keyword})", self.source, *shape, dtype)
        strides = tuple(itertools.accumulate(reversed(shape), operator.mul, initial=1))[-2::-1]
        if method == "new_empty" and self.device.type == "cuda" and 0 not in shape:
            source = Once("{}({}, {}, {})", empty_on_the_current_gpu, shape, strides, dtype)
        return BoundTensor(source, dtype, self.device, shape, strides)


def broadcast_strides(tensor: Tensor) -> list[Any]:
    """With 0 for a dimension of one."""
    return [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def row_alignment(tensor: Tensor) -> int:
    """The bytes, up to VECTOR_BYTES, that divide the address of every row. It is 0 if rows are not contiguous."""
    *outer, last = broadcast_strides(tensor)
    if last != 1 and tensor.shape[-1] != 1:
        return 0
    steps = (multiple_of(stride) * tensor.itemsize for stride in outer)
    return math.gcd(VECTOR_BYTES, multiple_of(tensor.data_ptr()), *steps)
