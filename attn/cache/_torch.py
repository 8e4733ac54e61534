"""The write in PyTorch, for devices that Triton does not serve. `_kernel` follows it step by step."""

import torch
from torch import Tensor

from attn.cache._job import Job, Places, Rotation, Transfer
from attn.core.quantized import ENCODINGS, Encoding, encode

ENCODING_OF_DTYPE = {encoding.dtype: encoding for encoding in ENCODINGS.values()}


def write(job: Job) -> None:
    assert job.key.source is not None
    slots, positions = _locate(job.places, job.key.source.shape[0] * job.key.source.shape[1])
    if job.query.source is not None and job.query.target is not None:
        query = _rotate(job.query.source.flatten(0, 1), positions, job.rotation)
        job.query.target.copy_(query.view(job.query.target.shape))
    _store(job.key, _rotate(job.key.source.flatten(0, 1), positions, job.rotation), slots)
    if job.value.source is not None:
        _store(job.value, job.value.source.flatten(0, 1), slots)


def _locate(places: Places, tokens: int) -> tuple[Tensor, Tensor | None]:
    if places.slots is not None:
        return places.slots.long(), places.positions
    assert places.q_starts is not None and places.k_starts is not None and places.k_lengths is not None
    q_starts, k_starts = places.q_starts.long(), places.k_starts.long()
    token = torch.arange(tokens, device=q_starts.device)
    sequence = torch.searchsorted(q_starts[1:-1], token, right=True)
    owned = (q_starts[sequence] <= token) & (token < q_starts[sequence + 1])
    key = token + places.k_lengths[sequence] - q_starts[sequence + 1]
    slots = k_starts[sequence] + key
    slots = torch.where(owned & (key >= 0) & (slots < k_starts[sequence + 1]), slots, -1)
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


def _store(transfer: Transfer, rows: Tensor, slots: Tensor) -> None:
    _, cache, scale, shift, fitted = transfer
    assert cache is not None
    pages, page_size = cache.shape[:2]
    inside = (slots >= 0) & (slots < pages * page_size)
    rows, slots = rows[inside], slots[inside]
    place = slots // page_size, slots % page_size
    if scale is None:
        cache[place] = rows.to(cache.dtype)
        return
    encoding = ENCODING_OF_DTYPE[cache.dtype]
    if fitted:
        _fit(rows.float().unflatten(-1, (scale.shape[-1], -1)), encoding, scale, shift, place)
    shape = (*cache.shape[:-1], -1)
    codes = encode(rows, encoding, scale.expand(shape)[place], None if shift is None else shift.expand(shape)[place])
    cache.view(torch.uint8)[place] = codes.view(torch.uint8)  # not every device indexes float8


def _fit(groups: Tensor, encoding: Encoding, scale: Tensor, shift: Tensor | None, place: tuple[Tensor, Tensor]) -> None:
    """Spreads the codes over each group's range: about zero if there is no shift."""
    largest = torch.finfo(scale.dtype).max
    if shift is None:
        step = groups.abs().amax(-1) / encoding.highest
    else:
        reach = torch.finfo(shift.dtype).max
        low, high = groups.amin(-1).clamp(-reach, reach), groups.amax(-1).clamp(-reach, reach)
        step = (high - low) / (encoding.highest - encoding.lowest)
        shift[place] = (low - encoding.lowest * step).to(shift.dtype)
    scale[place] = step.clamp(max=largest).to(scale.dtype)
