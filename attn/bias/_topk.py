"""`TopKMask`: a list of keys for each query."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attn.bias._base import AttentionBias
from attn.bias._checks import MaskError
from attn.core.mask import MaskSpec


@dataclass(eq=False)
class TopKMask(AttentionBias):
    """Each query sees only the keys that it lists, and no others are read.

    `indices` is int32 or int64, [B, Mq, k] or with a list for each KV head [B, Mq, Hk, k]. It is read at each call.
    An entry counts from the first key of the query's sequence. One that is negative or past the last is no key, and
    a repeat counts twice. Add another mask for pages, packing or causality: a key must then pass both.
    """

    indices: Tensor

    _is_mask: ClassVar[bool] = False

    def __post_init__(self) -> None:
        indices = self.indices
        if not isinstance(indices, Tensor):
            raise MaskError(f"indices must be an int32 or int64 tensor, got {type(indices).__name__}")
        if indices.dtype not in (torch.int32, torch.int64) or indices.ndim not in (3, 4):
            raise MaskError(
                "indices must be int32 or int64, [B, Mq, k] or [B, Mq, Hk, k], "
                f"got {indices.dtype} {list(indices.shape)}"
            )

    def _spec(self, batch: int, q_len: int, k_len: int, device: torch.device | None) -> MaskSpec:
        self.__post_init__()  # `indices` may have been replaced
        return MaskSpec(indices=self.indices)
