"""One checked write, as the kernel and its twin in PyTorch receive it."""

from typing import NamedTuple

from torch import Tensor


class Transfer(NamedTuple):
    """The query, key or value. All four tensors are [batch or page, row, group, head, width], with any strides."""

    source: Tensor | None = None  # None if the write has no such part
    target: Tensor | None = None  # the query's output, or a cache of numbers or codes
    scale: Tensor | None = None  # for codes. Its width counts the groups, and its other sizes are full or 1.
    shift: Tensor | None = None
    fitted: bool = False  # whether the coefficients are written, rather than read


class Destinations(NamedTuple):
    """Each token's slot and position, listed or following from its sequence. All are contiguous and 1-D.

    Token i of the nq in sequence s is its key j = i + k_lengths[s] - nq. That is slot `k_starts[s] + j`, which
    must lie before `k_starts[s + 1]`, and unless positions are listed it is position `j + first_positions[s]`.
    A sequence of one token and no keys is an idle place in a batch of decodes, and like slot -1 stores nothing.
    """

    slots: Tensor | None = None
    positions: Tensor | None = None
    q_starts: Tensor | None = None
    k_starts: Tensor | None = None
    k_lengths: Tensor | None = None
    first_positions: Tensor | None = None


class Rotation(NamedTuple):
    """A `Rope`'s fields, for the query and the key."""

    frequencies: Tensor | None = None
    interleaved: bool = False
    first_feature: int = 0
    magnitude: float = 1.0


class Job(NamedTuple):
    query: Transfer
    key: Transfer
    value: Transfer
    places: Destinations
    rotation: Rotation
