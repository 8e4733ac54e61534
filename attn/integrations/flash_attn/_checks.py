"""The checks that attn's own cannot make: it takes more layouts than each of FlashAttention's functions."""

import numbers
from typing import Any

import torch
from torch import Tensor

from attn.bias._bitmaps import can_wait
from attn.core.torch_private import hides_values

LAYOUTS = {3: "[tokens, heads, head dim]", 4: "[batch, length, heads, head dim]"}


def describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)} on {value.device}" if isinstance(value, Tensor) else repr(value)


def check_rank(name: str, tensor: Any, rank: int) -> None:
    if not isinstance(tensor, Tensor) or tensor.ndim != rank:
        raise ValueError(f"{name} must be a tensor {LAYOUTS[rank]}, not {describe(tensor)}")


def check_table(name: str, table: Any, device: torch.device, entries: int | None = None) -> None:
    """One int32 for each sequence, or with no `entries`, the bounds of any number of sequences."""
    fits = isinstance(table, Tensor) and table.dtype is torch.int32 and table.ndim == 1 and table.device == device
    if not fits or (table.shape[0] < 1 if entries is None else table.shape[0] != entries):
        size = "sequences + 1" if entries is None else entries
        raise ValueError(f"{name} must be torch.int32 [{size}] on {device}, not {describe(table)}")


def check_options(q: Tensor, sequences: int, scale: Any, softcap: Any, slopes: Any, sinks: Any) -> None:
    """Attention would refuse these too, but only after a cache had been written."""
    for name, number in (("softmax_scale", scale), ("softcap", softcap)):
        if name == "softmax_scale" and isinstance(number, Tensor) and number.ndim == 0:
            check_floats(name, number, number.device if number.is_cpu else q.device, ())
            number = number.item() if can_wait(number.device) else None
        if number is not None and not (isinstance(number, (float, numbers.Real)) and abs(float(number)) < 3.4e38):
            raise ValueError(f"{name} must be a finite number, not {describe(number)}")
    if slopes is not None:
        check_floats("alibi_slopes", slopes, q.device, (q.shape[-2],), (sequences, q.shape[-2]), (1, q.shape[-2]))
    if sinks is not None:
        check_floats("s_aux", sinks, q.device, (q.shape[-2],))


def check_floats(name: str, tensor: Any, device: torch.device, *shapes: tuple[int, ...]) -> None:
    fits = isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.device == device
    if not fits or not any(tensor.shape == shape for shape in shapes):
        raise ValueError(f"{name} must be a float tensor {list(shapes[0])} on {device}, not {describe(tensor)}")


def can_read(tensor: Tensor) -> bool:
    """Whether its values can be checked with no wait for a GPU and no break in a graph."""
    return tensor.is_cpu and type(tensor) is Tensor and not hides_values()


def refuse_where_known(faulty: Tensor, fault: str) -> Tensor:
    """`faulty` has a bool for each sequence. Where only the GPU knows them, the caller makes those sequences NaN."""
    if can_read(faulty) and faulty.any():
        raise ValueError(f"for sequence {int(faulty.nonzero()[0])}, {fault}")
    return faulty


def unpacked(name: str, tensor: Any, rank: int, parts: int) -> tuple[Tensor, ...]:
    if not isinstance(tensor, Tensor) or tensor.ndim != rank + 1 or tensor.shape[-3] != parts:
        layout = LAYOUTS[rank].replace("heads", f"{parts}, heads")
        raise ValueError(f"{name} must be a tensor {layout}, not {describe(tensor)}")
    return tensor.unbind(-3)


def split_heads(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """Views of Q, K and V in [B, M, 3, H, K] or [B, M, H + 2 * Hk, K]. Unlike `unbind`'s, they may change in place."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        return qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]
    if qkv.ndim != 4 or not num_heads_q or qkv.shape[2] <= num_heads_q or (qkv.shape[2] - num_heads_q) % 2:
        raise ValueError(
            "qkv must be [batch, length, 3, heads, head dim], or [batch, length, num_heads_q + 2 * KV heads, head dim],"
            f" but it is {list(qkv.shape)} and num_heads_q is {num_heads_q}"
        )
    values = (qkv.shape[2] + num_heads_q) // 2
    return qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:values], qkv[:, :, values:]
