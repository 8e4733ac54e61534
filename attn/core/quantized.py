"""`QuantizedKV`: keys or values held as codes, which kernels dequantize as they read them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attn.core import lost_writes
from attn.core.arithmetic import broadcasts_to
from attn.core.lost_writes import Cause
from attn.core.torch_private import GetAttrKey, register_pytree_node

Format = Literal["int8", "fp8_e4m3", "int4"]
Granularity = Literal["layer", "head", "token"]


class Encoding(NamedTuple):
    dtype: torch.dtype  # no two formats share one, so below the public functions the codes' dtype names the format
    lowest: int  # the range of the codes that `quantize` writes
    highest: int
    per_byte: int


ENCODINGS: dict[str, Encoding] = {
    "int8": Encoding(torch.int8, -127, 127, 1),
    "fp8_e4m3": Encoding(torch.float8_e4m3fn, -448, 448, 1),
    "int4": Encoding(torch.uint8, 0, 15, 2),
}
COEFFICIENT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# The scale that calibration gives to samples of zeros. Like 0, it holds nothing else.
EMPTY_SCALE = torch.finfo(torch.float32).tiny


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedKV:
    """Keys or values whose features are `code * scale + shift`. Attention takes one in place of either tensor.

    Attributes:
        codes: Laid out like the tensor that they stand for. Their dtype is int8 for "int8" and float8_e4m3fn for
            "fp8_e4m3". For "int4" it is uint8, and a byte holds two unsigned codes, the first in its low half.
        format: "int8", "fp8_e4m3" or "int4".
        scale: Broadcasts to `[*codes.shape[:-1], groups]`, a group being a run of consecutive features. So it is
            `[]` for a whole layer, `[H, 1]` by head, `[B, M, H, 1]` by token and `[B, M, H, groups]` by group.
            One dimension alone could mean heads or groups, so it must have size 1.
        shift: None, or shaped like `scale`.
    """

    codes: Tensor
    format: Format
    scale: Tensor
    shift: Tensor | None = None

    def __post_init__(self) -> None:
        dtype = encoding_of(self.format).dtype
        if not isinstance(self.codes, Tensor) or self.codes.dtype is not dtype or self.codes.ndim == 0:
            raise ValueError(
                f"codes in format {self.format!r} must be a tensor of {dtype}, not {_describe(self.codes)}"
            )
        self._check_coefficients("scale", self.scale)
        if self.shift is not None:
            self._check_coefficients("shift", self.shift)
            if self.shift.shape != self.scale.shape:
                raise ValueError(
                    f"shift must have scale's shape, {list(self.scale.shape)}, not {list(self.shift.shape)}"
                )

    @property
    def shape(self) -> torch.Size:
        """The shape of the tensor that the codes stand for."""
        return torch.Size((*self.codes.shape[:-1], features_in(self.codes)))

    @property
    def device(self) -> torch.device:
        """The device of the codes."""
        return self.codes.device

    @property
    def groups(self) -> int:
        """How many runs of features in a head have a scale of their own."""
        return self.scale.shape[-1] if self.scale.ndim else 1

    @classmethod
    def quantize(
        cls,
        tensor: Tensor,
        format: Format,
        *,
        per: Granularity | None = None,
        groups: int | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> "QuantizedKV":
        """Rounds `tensor`, `[..., H, K]`, to the nearest codes. Under a given scale, values past their range saturate.

        Unless `scale` is given, coefficients are fitted to each of the `groups` (by default 1) of each layer, head or
        token (the default): a float32 scale to the largest magnitude for 8 bits, and a float16 scale and shift to
        the range for 4. `per` and `groups` cannot be given together with `scale`.

        Raises:
            ValueError: If a given scale is zero or not finite under values other than 0, or integer codes would have
                to hold NaN, or a fitted scale or shift overflows float16. On a GPU a later call raises it.
        """
        lost_writes.raise_pending()
        encoding, fixed = encoding_of(format), scale is not None
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.ndim < 2:
            raise ValueError(f"tensor must be a float tensor of shape [..., H, K], not {_describe(tensor)}")
        if tensor.layout is not torch.strided or tensor.shape[-1] == 0:
            raise ValueError(f"tensor must be dense and have features, not {tensor.layout} {_describe(tensor)}")
        if tensor.shape[-1] % encoding.per_byte:
            raise ValueError(f"format {format!r} needs an even head dim, not {tensor.shape[-1]}")
        if scale is None:
            if shift is not None:
                raise ValueError("shift can be given only together with scale")
            per, groups = "token" if per is None else per, 1 if groups is None else groups
            scale, shift = _fit(tensor.detach().float(), encoding, per, groups)
        elif per is not None or groups is not None:
            raise ValueError(f"per and groups say how to fit a scale, but scale is given with {per=} and {groups=}")
        codes = tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] // encoding.per_byte, dtype=encoding.dtype)
        quantized = cls(codes, format, scale, shift)
        codes.copy_(encode(tensor.detach(), encoding, scale, shift))
        if fixed:
            for cause, lost in losses(tensor.detach(), encoding, scale, shift).items():
                torch.ops.attn.report_lost_write(codes, lost.any(), cause.value)
        elif shift is not None:
            torch.ops.attn.report_lost_write(codes, overflows(tensor, scale).any(), Cause.RANGE.value)
        return quantized

    @classmethod
    def from_int4_words(cls, words: Tensor, groups: int = 1) -> "QuantizedKV":
        """Views xformers' INT4 rows of int32: a coefficient word for each group, then words of eight codes."""
        _check_words("words", words)
        if not isinstance(groups, int) or not 0 < groups < words.shape[-1]:
            raise ValueError(f"groups must be from 1 to {words.shape[-1] - 1} in rows of this length, not {groups!r}")
        return cls(words[..., groups:].view(torch.uint8), "int4", *_halves(words[..., :groups]))

    @classmethod
    def from_fp8_words(cls, words: Tensor, scale_shift: Tensor) -> "QuantizedKV":
        """Views xformers' FP8 rows of int32, four codes to a word, and its tensor of one coefficient word a row."""
        _check_words("words", words)
        if not isinstance(scale_shift, Tensor) or scale_shift.shape != words.shape[:-1]:
            raise ValueError(f"scale_shift must have shape {list(words.shape[:-1])}, not {_describe(scale_shift)}")
        _check_words("scale_shift", scale_shift.unsqueeze(-1))
        return cls(words.view(torch.float8_e4m3fn), "fp8_e4m3", *_halves(scale_shift.unsqueeze(-1)))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The tensor that the codes stand for, `codes * scale + shift`."""
        if not getattr(dtype, "is_floating_point", False) or dtype.itemsize < 2:
            raise ValueError(f"dtype must be a 16-bit or wider float dtype, not {dtype!r}")
        return decode(self.codes, self.scale, self.shift, dtype)

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "QuantizedKV":
        """Applies to codes and coefficients a function that picks or rearranges rows: `lambda x: x[:, :100]`."""
        shape = (*self.codes.shape[:-1], self.groups)
        shift = None if self.shift is None else function(self.shift.expand(shape))
        return QuantizedKV(function(self.codes), self.format, function(self.scale.expand(shape)), shift)

    def __getstate__(self) -> dict[str, Any]:
        """`pickle` cannot load 8-bit floats, nor `torch.save` store one buffer in two dtypes: those go as bytes."""
        state = dict(vars(self))
        for name, part in vars(self).items():
            if not isinstance(part, Tensor):
                continue
            among_codes = part is not self.codes and part.untyped_storage() is self.codes.untyped_storage()
            if among_codes or part.dtype is torch.float8_e4m3fn:
                state[name] = part.unsqueeze(-1).view(torch.uint8), part.dtype
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, part in state.items():
            vars(self)[name] = part[0].view(part[1]).squeeze(-1) if isinstance(part, tuple) else part
        self.__post_init__()

    def _check_coefficients(self, name: str, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor) or tensor.dtype not in COEFFICIENT_DTYPES:
            raise ValueError(f"{name} must be a tensor of float32, float16 or bfloat16, not {_describe(tensor)}")
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, but the codes are on {self.device}")
        if tensor.ndim == 1 and self.codes.ndim > 1 and tensor.shape[0] > 1:
            raise ValueError(
                f"{name} of shape {list(tensor.shape)} is ambiguous: give [H, 1] by head, or [1, groups] by group"
            )
        *rows, width = self.codes.shape
        if not broadcasts_to(tensor.shape[:-1], rows) or self.groups == 0 or width % self.groups:
            raise ValueError(
                f"{name} must broadcast to {rows} followed by a number of groups that divides {width}, "
                f"but its shape is {list(tensor.shape)}"
            )


register_pytree_node(
    QuantizedKV,
    lambda kv: ([kv.codes, kv.scale, kv.shift], kv.format),
    lambda leaves, format: _unchecked(format, *leaves),
    serialized_type_name="attn.QuantizedKV",
    flatten_with_keys_fn=lambda kv: (
        [(GetAttrKey(name), getattr(kv, name)) for name in ("codes", "scale", "shift")],
        kv.format,
    ),
)


def _report(codes: Tensor, lost: Tensor, cause: int) -> None:
    lost_writes.report(Cause(cause), lost)


def _report_batched(info: Any, dims: Any, *arguments: Any) -> tuple[None, None]:
    return torch.ops.attn.report_lost_write(*arguments), None


# An op, since a compiler cannot branch on values. It claims to write the codes, or it would be dropped as dead code.
_LIBRARY = torch.library.Library("attn", "FRAGMENT")
_LIBRARY.define("report_lost_write(Tensor(a!) codes, Tensor lost, int cause) -> ()")
_LIBRARY.impl("report_lost_write", _report, "CompositeExplicitAutograd")
torch.library.register_fake("attn::report_lost_write", lambda *arguments: None, lib=_LIBRARY)
torch.library.register_vmap("attn::report_lost_write", _report_batched, lib=_LIBRARY)


def encoding_of(format: str) -> Encoding:
    if not isinstance(format, str) or format not in ENCODINGS:
        raise ValueError(f"format must be one of {list(ENCODINGS)}, not {format!r}")
    return ENCODINGS[format]


def features_in(rows: Tensor) -> int:
    """The head dim of K or V, whether it holds numbers or codes."""
    return rows.shape[-1] * 2 if rows.dtype is torch.uint8 else rows.shape[-1]


def encode(tensor: Tensor, encoding: Encoding, scale: Tensor, shift: Tensor | None) -> Tensor:
    """code = clamp((x - shift) / scale) in float32, rounded half to even. A scale of 0 divides like one of 1."""
    scale = _by_group(scale).float()
    grouped = tensor.float().unflatten(-1, (scale.shape[-2], -1))
    if shift is not None:
        grouped = grouped - _by_group(shift).float()
    steps = (grouped / scale.masked_fill(scale == 0, 1)).flatten(-2).clamp(encoding.lowest, encoding.highest)
    if encoding.dtype.is_floating_point:
        return steps.to(encoding.dtype)
    codes = steps.nan_to_num(0).round().to(encoding.dtype)
    return codes if encoding.per_byte == 1 else codes[..., 0::2] | codes[..., 1::2] << 4


def losses(tensor: Tensor, encoding: Encoding, scale: Tensor, shift: Tensor | None) -> dict[Cause, Tensor]:
    """Where `encode` under fixed coefficients would store something other than the nearest code."""
    scale = _by_group(scale).float().abs()
    grouped = tensor.unflatten(-1, (scale.shape[-2], -1))
    sizes = (grouped if shift is None else grouped.float() - _by_group(shift).float()).abs()
    found = {Cause.SCALE: (sizes > 0) & ~((scale > EMPTY_SCALE) & scale.isfinite())}
    if not encoding.dtype.is_floating_point:
        found[Cause.NAN] = grouped.isnan() & scale.isfinite()
    return found


def decode(codes: Tensor, scale: Tensor, shift: Tensor | None, dtype: torch.dtype) -> Tensor:
    if codes.dtype is torch.uint8:
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(-2)
    wide = torch.promote_types(dtype, torch.float32)
    scale = _by_group(scale).to(wide)
    grouped = codes.to(wide).unflatten(-1, (scale.shape[-2], -1)) * scale
    if shift is not None:
        grouped += _by_group(shift)
    return grouped.flatten(-2).to(dtype)


def _by_group(coefficients: Tensor) -> Tensor:
    """To broadcast against [..., group, feature]."""
    return torch.atleast_1d(coefficients).unsqueeze(-1)


def _fit(tensor: Tensor, encoding: Encoding, per: str, groups: int) -> tuple[Tensor, Tensor | None]:
    if per not in ("layer", "head", "token"):
        raise ValueError(f"per must be 'layer', 'head' or 'token', not {per!r}")
    if (
        not isinstance(groups, int)
        or isinstance(groups, bool)
        or groups < 1
        or tensor.shape[-1] // encoding.per_byte % groups
    ):
        raise ValueError(
            f"groups must divide the {tensor.shape[-1] // encoding.per_byte} bytes of a row, not {groups!r}"
        )
    leading = {"layer": tensor.ndim - 1, "head": min(2, tensor.ndim - 2), "token": 0}[per]
    grouped, over = tensor.unflatten(-1, (groups, -1)), (*range(leading), -1)
    if not tensor.numel() and leading:
        grouped = grouped.new_zeros(*[1] * leading, *grouped.shape[leading:])
    if per == "layer" and groups > 1:
        grouped = grouped.unsqueeze(-3)  # to give [1, groups]
    if encoding.lowest < 0:
        return grouped.abs().amax(over) / encoding.highest, None
    low, high = grouped.amin(over), grouped.amax(over)
    return held_or_nan(((high - low) / encoding.highest).half(), low.half())


def held_or_nan(scale: Tensor, shift: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Fitted coefficients, under which a group reads as NaN if one overflowed. A shift of -inf could hide its key."""
    held = scale.isfinite() if shift is None else scale.isfinite() & shift.isfinite()
    return scale.where(held, torch.nan), shift


def overflows(tensor: Tensor, scale: Tensor) -> Tensor:
    """The groups of finite values that `held_or_nan` has made NaN."""
    finite = tensor.isfinite().unflatten(-1, (torch.atleast_1d(scale).shape[-1], -1)).all(-1)
    return scale.isnan() & ((~finite).sum_to_size(scale.shape) == 0)


def _check_words(name: str, words: Tensor) -> None:
    if not isinstance(words, Tensor) or words.dtype is not torch.int32 or words.ndim == 0 or words.stride(-1) != 1:
        raise ValueError(f"{name} must be a tensor of int32 whose last stride is 1, not {_describe(words)}")


def _halves(words: Tensor) -> tuple[Tensor, Tensor]:
    """The float16 scale and shift in the low and high halves of coefficient words."""
    halves = words.view(torch.float16)
    return halves[..., 0::2], halves[..., 1::2]


def _unchecked(format: str, codes: object, scale: object, shift: object) -> QuantizedKV:
    """Pytree functions put things other than tensors in a tree's leaves."""
    quantized = object.__new__(QuantizedKV)
    quantized.__dict__.update(codes=codes, format=format, scale=scale, shift=shift)
    return quantized


def _describe(thing: object) -> str:
    return f"{thing.dtype} of shape {list(thing.shape)}" if isinstance(thing, Tensor) else type(thing).__name__
