"""The 8-bit operands of a call with `precision=`.

    Q   rotated, with a scale for each token
    K   centred on its sequence, rotated, with a scale for each block of tokens
    V   with a scale for each block of tokens
    P   for each row and block of keys, e4m3 codes that fall from TOP_CODE in step with the scores

Scales are float32 and per head, and map the largest magnitude to the largest code. Blocks count from their sequence's
first key. The rotation is orthogonal, so it leaves q.k alone while it spreads an outlier over all features. Centring
takes q.centre from all of a row's scores alike; that is kept as the row's shift, for the LSE, sinks and softcap.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from attn.core.mask import MaskSpec

Precision = Literal["fp8", "int8_fp8"]

SCORE_CODES: dict[str, torch.dtype] = {"fp8": torch.float8_e4m3fn, "int8_fp8": torch.int8}  # of Q and K
LARGEST_CODE = {torch.float8_e4m3fn: 448, torch.int8: 127}
HEAD_DIMS = (64, 128, 256)
BLOCK = 128
SMALLEST_SCALE = 1e-30  # which an all-zero block gets

# e4m3 has 8 codes to each doubling, spaced almost evenly in the logarithm. A score that is x doublings below its
# block's highest gets the code nearest to TOP_CODE - 8x, and each row is divided by what its codes add up to.
# The unevenness averages out at this code, so the highest score is weighed like the rest.
TOP_CODE = 126
CODES_PER_DOUBLING = 8

# Features are rotated in runs of at most WIDEST_ROTATION: feature i changes sign if bit 16 of i * i * SIGN_HASH is
# set, so that no plain pattern is gathered into one feature, and then comes Sylvester's Hadamard matrix.
WIDEST_ROTATION = 128
SIGN_HASH = 40503

# The centre is a mean over at most CENTRE_SAMPLES evenly spaced keys, less each feature's highest and lowest. Any
# vector near the mean serves, and this one needs no pass over K and is deaf to one huge key.
CENTRE_SAMPLES = 128


class KeyBlocks(NamedTuple):
    """K and V. Block b of sequence s lies in slot b, or when packed in slot `first key // BLOCK + s + b`.

    Keys that none of a sequence's queries sees are zero, as is the end of its last block, and they enter neither
    centre nor scale. Slots that no sequence owns hold anything.
    """

    keys: Tensor  # [B, G, Hk, slots, BLOCK, K]
    values: Tensor  # [B, G, Hk, slots, Kv, BLOCK], with each 16 keys in the order 0 1 8 9 2 3 10 11 ...
    scales: Tensor  # [2, B, G, Hk, slots]: K's, then V's
    centres: Tensor  # [sequences, G, Hk, K], rotated


class QueryRows(NamedTuple):
    """Q. Rows that no sequence owns hold anything."""

    codes: Tensor  # [B, G, H, Mq, K]
    terms: Tensor  # [B, G, H, Mq, 2]: the scale and the shift


def empty_key_blocks(key: Tensor, value: Tensor, mask: MaskSpec, precision: str) -> KeyBlocks:
    batches, rows, groups, heads, head_dim = key.shape
    sequences = batches if mask.q_starts is None else mask.q_starts.shape[0] - 1
    slots = (batches, groups, heads, slots_for(rows, mask))
    return KeyBlocks(
        key.new_empty(*slots, BLOCK, head_dim, dtype=SCORE_CODES[precision]),
        key.new_empty(*slots, value.shape[-1], BLOCK, dtype=torch.float8_e4m3fn),
        key.new_empty(2, *slots, dtype=torch.float32),
        key.new_empty(sequences, groups, heads, head_dim, dtype=torch.float32),
    )


def empty_query_rows(query: Tensor, dtype: torch.dtype) -> QueryRows:
    batches, rows, groups, heads, head_dim = query.shape
    return QueryRows(
        query.new_empty(batches, groups, heads, rows, head_dim, dtype=dtype),
        query.new_empty(batches, groups, heads, rows, 2, dtype=torch.float32),
    )


def slots_for(rows: int, mask: MaskSpec) -> int:
    return (rows + BLOCK - 1) // BLOCK + (0 if mask.q_starts is None else mask.q_starts.shape[0] - 1)
