"""The write in PyTorch, for devices that Triton does not serve. `_kernel` follows it step by step.

This one can wait for its device, so it raises for a token that cannot land before it writes any.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.cache._job import Destinations, Job, Rotation, Transfer
from attn.core.lost_writes import MESSAGES, Cause
from attn.core.quantized import ENCODINGS, Encoding, encode, held_or_nan, losses, overflows

ENCODING_OF_DTYPE = {encoding.dtype: encoding for encoding in ENCODINGS.values()}


class Assignment(NamedTuple):
    target: Tensor
    index: Any
    values: Tensor


def write(job: Job) -> None:
    query, key, value, places, rotation = job
    assert key.source is not None and key.target is not None
    slots, positions = _locate(places, key.source.shape[0] * key.source.shape[1])
    pages, page_size = key.target.shape[:2]
    kept = slots != -1
    slots = slots[kept]
    _refuse(Cause.SLOT, (slots < 0) | (slots >= pages * page_size), "slot", slots)
    ordered = slots.sort().values
    _refuse(Cause.SHARED_SLOT, ordered[1:] == ordered[:-1], "slot", ordered)

    place = slots // page_size, slots % page_size
    assignments = _stores(key, _rotate(key.source.flatten(0, 1), positions, rotation)[kept], place, slots)
    if value.source is not None:
        assignments += _stores(value, value.source.flatten(0, 1)[kept], place, slots)
    if query.source is not None and query.target is not None:
        turned = _rotate(query.source.flatten(0, 1), positions, rotation)
        assignments.append(Assignment(query.target, ..., turned.view(query.target.shape)))
    _assign_all_or_none(assignments)


def _refuse(cause: Cause, lost: Tensor, name: str, numbers: Tensor) -> None:
    """`numbers` names each row of `lost`."""
    if lost.any():
        raise ValueError(f"{MESSAGES[cause]} ({name} {int(numbers[lost.nonzero()[0, 0]])})")


def _assign_all_or_none(assignments: list[Assignment]) -> None:
    before = [Assignment(target, index, target[index].clone()) for target, index, _ in assignments]
    try:
        for target, index, values in assignments:
            target[index] = values
    except BaseException:
        for target, index, values in before:
            target[index] = values
        raise


def _locate(places: Destinations, tokens: int) -> tuple[Tensor, Tensor | None]:
    if places.slots is not None:
        return places.slots.long(), places.positions
    assert places.q_starts is not None and places.k_starts is not None and places.k_lengths is not None
    q_starts, k_starts = places.q_starts.long(), places.k_starts.long()
    token = torch.arange(tokens, device=q_starts.device)
    sequence = torch.searchsorted(q_starts[1:-1], token, right=True)
    first, end, length = q_starts[sequence], q_starts[sequence + 1], places.k_lengths[sequence]
    owned = (first <= token) & (token < end)
    key = token + length - end
    slots = k_starts[sequence] + key
    stored = owned & ((length != 0) | (end - first != 1))
    _refuse(Cause.LENGTH, stored & ((key < 0) | (slots >= k_starts[sequence + 1])), "sequence", sequence)
    slots = torch.where(stored, slots, -1)
    if places.positions is not None:
        return slots, places.positions
    if places.first_positions is not None:
        key = key + places.first_positions[sequence]
    return slots, torch.where(owned, key, 0)


def _rotate(rows: Tensor, positions: Tensor | None, rotation: Rotation) -> Tensor:
    frequencies = rotation.frequencies
    if frequencies is None or positions is None:
        return rows
    wide = torch.promote_types(rows.dtype, frequencies.dtype)
    angles = positions.to(frequencies.dtype)[:, None, None, None] * frequencies
    cos, sin = (wave.to(wide) * rotation.magnitude for wave in (angles.cos(), angles.sin()))
    rows = rows.to(wide, copy=True)
    pairs = rows.narrow(-1, rotation.first_feature, 2 * len(frequencies))
    x, y = (pairs[..., 0::2], pairs[..., 1::2]) if rotation.interleaved else pairs.chunk(2, -1)
    x[:], y[:] = x * cos - y * sin, y * cos + x * sin
    return rows


def _stores(transfer: Transfer, rows: Tensor, place: tuple[Tensor, Tensor], slots: Tensor) -> list[Assignment]:
    _, cache, scale, shift, fitted = transfer
    assert cache is not None
    if scale is None:
        return [Assignment(cache, place, rows.to(cache.dtype))]
    encoding, assignments = ENCODING_OF_DTYPE[cache.dtype], []
    if fitted:
        scales, shifts = _fit(rows.float().unflatten(-1, (scale.shape[-1], -1)), encoding, scale, shift)
        _refuse(Cause.RANGE, overflows(rows, scales), "slot", slots)
        assignments.append(Assignment(scale, place, scales))
        if shift is not None and shifts is not None:
            assignments.append(Assignment(shift, place, shifts))
    else:
        shape = (*cache.shape[:-1], -1)
        scales, shifts = scale.expand(shape)[place], None if shift is None else shift.expand(shape)[place]
        for cause, lost in losses(rows, encoding, scales, shifts).items():
            _refuse(cause, lost, "slot", slots)
    codes = encode(rows, encoding, scales, shifts).view(torch.uint8)  # not every device indexes float8
    return [*assignments, Assignment(cache.view(torch.uint8), place, codes)]


def _fit(groups: Tensor, encoding: Encoding, scale: Tensor, shift: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Coefficients like these that spread the codes over each group's range: about zero if there is no shift."""
    if shift is None:
        step = groups.abs().amax(-1) / encoding.highest
    else:
        low, high = groups.amin(-1), groups.amax(-1)
        step = (high - low) / (encoding.highest - encoding.lowest)
        shift = (low - encoding.lowest * step).to(shift.dtype)
    return held_or_nan(step.to(scale.dtype), shift)
