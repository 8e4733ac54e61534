"""`write_kv`: from its arguments to a `Job`."""

from torch import Tensor

from attn.bias._steps import check_not_ended
from attn.cache._job import Destinations, Job, Rotation, Transfer
from attn.cache._rope import Rope
from attn.cache._run import run_job
from attn.core.checks import check_dense
from attn.core.quantized import QuantizedKV

Cache = Tensor | QuantizedKV
_NO_ROTATION = Rotation()


def write_kv(
    key: Tensor,
    value: Tensor | None,
    key_cache: Cache,
    value_cache: Cache | None,
    slots: Tensor,
    *,
    query: Tensor | None = None,
    rope: Rope | None = None,
    positions: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor | None:
    """Writes new tokens into a cache, in one kernel that also applies RoPE and quantizes.

    A tensor that is written may not overlap another argument. Interleaved views of one buffer, such as `pool[0::2]` and
    `pool[1::2]`, do not overlap. Shifted ones, such as `pool[:-1]` and `pool[1:]`, do: write each in a call of its own,
    with `value=None`.

    Args:
        key: [tokens, H, K], or [B, M, (G,) H, K] for B * M tokens, with any strides.
        value: Like `key`, with its own head dim. None, like `value_cache`, if the values are part of the keys.
        key_cache, value_cache: [pages, page_size, (G,) H, K], with any strides. The coefficients of a `QuantizedKV`
            are fitted to each token if it has them for each slot and head. Otherwise they are used as they are,
            and values past their range saturate.
        slots: [tokens], int32 or int64: `page * page_size + row`. A slot of -1 is padding, and is skipped.
        query: Like `key`, with its own heads, to be rotated by `rope` as well.
        rope: Rotates the query, and the key before it is stored. It needs `positions`, [tokens].
        out: Where the rotated query goes. It may be `query` itself.

    Returns:
        The query with RoPE applied, if one is given.

    Raises:
        ValueError: If a token cannot land: its slot is outside the cache or another token's, or fixed coefficients
            cannot hold it. The kernel cannot raise, so on a GPU a later call does.
    """
    check_not_ended("slots", slots)
    if (rope is None) != (positions is None):
        raise ValueError(f"rope and positions go together, but {'rope' if rope is None else 'positions'} is None")
    return write(query, key, value, key_cache, value_cache, Destinations(slots, positions), rope, out)


def write(
    query: Tensor | None,
    key: Tensor,
    value: Tensor | None,
    key_cache: Cache,
    value_cache: Cache | None,
    places: Destinations,
    rope: Rope | None,
    out: Tensor | None,
) -> Tensor | None:
    """Checks all but the tables of sequences, and only then writes."""
    if query is None and out is not None:
        raise ValueError("out is for the turned query, but query is None")
    if query is not None and out is None:
        check_dense("query", query)
        out = query.new_empty(query.shape)
    transfers = Transfer(query, out), _into(key, key_cache), _into(value, value_cache)
    run_job(Job(*transfers, places, _NO_ROTATION if rope is None else _rotation(rope)))
    return out


def _into(tokens: Tensor | None, cache: Cache | None) -> Transfer:
    if not isinstance(cache, QuantizedKV):
        return Transfer(tokens, cache)
    return Transfer(tokens, cache.codes, cache.scale, cache.shift, cache.scale.ndim >= cache.codes.ndim - 1)


def _rotation(rope: Rope) -> Rotation:
    if not isinstance(rope, Rope):
        raise ValueError(f"rope must be a Rope or None, not {type(rope).__name__}")
    return Rotation(rope.frequencies, rope.interleaved, rope.first_feature, float(rope.magnitude))
