"""Masks and biases for `attn_bias=`. They describe a mask instead of storing it, so kernels skip what it hides.

    LowerTriangularMask()                          a causal language model
    LowerTriangularFromBottomRightMask()           new tokens after a cached prefix
    BlockDiagonalCausalMask.from_seqlens(lengths)  packed documents
    SequenceMask(...)                              lengths, padding, windows and page tables, from device tensors
    FunctionMask, BlockSparseMask, TopKMask        any rule, a choice of blocks, a list of keys for each query

`+` adds a float tensor or `ALiBi` to a mask, and `&` a bool tensor, a `FunctionMask` or a `BlockSparseMask`. The other
classes are those of xformers.
"""

from attn.bias import _pytree
from attn.bias._base import ALiBi, AttentionBias, _CombinedBias
from attn.bias._block_diagonal import (
    BlockDiagonalCausalFromBottomRightMask,
    BlockDiagonalCausalLocalAttentionFromBottomRightMask,
    BlockDiagonalCausalLocalAttentionMask,
    BlockDiagonalCausalMask,
    BlockDiagonalMask,
)
from attn.bias._blocks import BlockSparseMask, FunctionMask
from attn.bias._gappy import BlockDiagonalCausalWithOffsetGappyKeysMask, BlockDiagonalGappyKeysMask
from attn.bias._padded import (
    BlockDiagonalCausalLocalAttentionPaddedKeysMask,
    BlockDiagonalCausalWithOffsetPaddedKeysMask,
    BlockDiagonalLocalAttentionPaddedKeysMask,
    BlockDiagonalPaddedKeysMask,
)
from attn.bias._paged import (
    PagedBlockDiagonalCausalWithOffsetGappyKeysMask,
    PagedBlockDiagonalCausalWithOffsetPaddedKeysMask,
    PagedBlockDiagonalGappyKeysMask,
    PagedBlockDiagonalPaddedKeysMask,
)
from attn.bias._plot import plot
from attn.bias._seqinfo import _GappySeqInfo, _PaddedSeqLenInfo, _SeqLenInfo
from attn.bias._sequence_mask import SequenceMask
from attn.bias._topk import TopKMask
from attn.bias._triangular import (
    LocalAttentionFromBottomRightMask,
    LowerTriangularFromBottomRightLocalAttentionMask,
    LowerTriangularFromBottomRightMask,
    LowerTriangularMask,
    LowerTriangularMaskWithTensorBias,
)
from attn.core import storage as _storage

__all__ = [
    "VARLEN_BIASES",
    "ALiBi",
    "AttentionBias",
    "BlockDiagonalCausalFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionMask",
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask",
    "BlockDiagonalCausalMask",
    "BlockDiagonalCausalWithOffsetGappyKeysMask",
    "BlockDiagonalCausalWithOffsetPaddedKeysMask",
    "BlockDiagonalGappyKeysMask",
    "BlockDiagonalLocalAttentionPaddedKeysMask",
    "BlockDiagonalMask",
    "BlockDiagonalPaddedKeysMask",
    "BlockSparseMask",
    "FunctionMask",
    "LocalAttentionFromBottomRightMask",
    "LowerTriangularFromBottomRightLocalAttentionMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "LowerTriangularMaskWithTensorBias",
    "PagedBlockDiagonalCausalWithOffsetGappyKeysMask",
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask",
    "PagedBlockDiagonalGappyKeysMask",
    "PagedBlockDiagonalPaddedKeysMask",
    "SequenceMask",
    "TopKMask",
    "plot",
]

VARLEN_BIASES = (
    BlockDiagonalMask,
    BlockDiagonalPaddedKeysMask,
    BlockDiagonalGappyKeysMask,
    PagedBlockDiagonalPaddedKeysMask,
    PagedBlockDiagonalGappyKeysMask,
)


def _register() -> None:
    public = [value for name in __all__ if isinstance(value := globals()[name], type)]
    for cls in (*public, _CombinedBias, _SeqLenInfo, _PaddedSeqLenInfo, _GappySeqInfo):
        _storage.publish(__name__, cls)
        _pytree.register(cls)


_register()
