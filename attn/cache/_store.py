"""The memory of a paged cache's keys, or of its values, and the formats that it can have."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from attn.cache import _checks as checks
from attn.core.checks import check_dense
from attn.core.quantized import EMPTY_SCALE, Format, Granularity, QuantizedKV, encoding_of
from attn.core.torch_private import foreach_copy_

E4M3_NAN = 0x7F


@dataclass(frozen=True)
class Quantization:
    """How a `PagedKVCache` holds its keys or values.

    Attributes:
        format: "int8", "fp8_e4m3" or "int4".
        per: "token" fits the scales to each head of each token as it is written. "layer" and "head" fix them by
            calibration, and values past their range saturate.
        groups: The runs of features in a head that have a scale each.
    """

    format: Format
    _: KW_ONLY
    per: Granularity = "token"
    groups: int = 1

    def __post_init__(self) -> None:
        encoding_of(self.format)
        checks.integer("groups", self.groups, 1)
        if self.per not in ("layer", "head", "token"):
            raise ValueError(f"per must be 'layer', 'head' or 'token', not {self.per!r}")
        if self.format == "int4" and self.per != "token":
            raise ValueError(f"int4 has too few codes for a fixed range: per must be 'token', not {self.per!r}")


def quantization_of(name: str, format: Any, head_dim: int) -> Quantization | None:
    if format is None:
        return None
    if not isinstance(format, Quantization | str):
        raise ValueError(f"{name} must be a Quantization, a format's name or None, not {format!r}")
    quantization = format if isinstance(format, Quantization) else Quantization(format)  # type: ignore[arg-type]
    if head_dim % (multiple := quantization.groups * encoding_of(quantization.format).per_byte):
        raise ValueError(f"{name} is {quantization}, so the head dim must be a multiple of {multiple}, not {head_dim}")
    return quantization


class Store:
    """Layers of one kind lie in one tensor, [layer, page, row, head, width], so one operation serves them all."""

    def __init__(
        self, shape: tuple[int, ...], quantization: Quantization | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        *rows, features = shape
        layers, _, _, self.heads = rows
        self.quantization, self.features = quantization, features
        self.layers: list[Tensor | QuantizedKV]
        # Calibrated scales: the host's copy, [layer, heads or 1, groups], is 0 until a layer has them.
        self.calibration: Tensor | None = None
        self.uncalibrated: set[int] = set()
        # What a slot holds from its reservation until its token comes, for each of `paged`. None leaves that one alone.
        self.blanks: list[float | None] = [torch.nan]
        self.pattern: Tensor | None = None
        if quantization is None:
            self.paged = [torch.zeros(shape, dtype=dtype, device=device)]
            self.layers = list(self.paged[0])
            return

        format, encoding = quantization.format, encoding_of(quantization.format)
        self.paged = [torch.zeros(*rows, features // encoding.per_byte, dtype=torch.uint8, device=device)]
        codes = self.paged[0].view(encoding.dtype)
        if quantization.per == "token":
            kinds = [torch.float16, torch.float16] if format == "int4" else [torch.float32]
            self.paged += [_coefficients(rows, quantization.groups, kind, device) for kind in kinds]
            self.blanks = [None, *[torch.nan] * len(kinds)]
            self.layers = [QuantizedKV(codes[n], format, *(t[n] for t in self.paged[1:])) for n in range(layers)]
        else:
            heads = self.heads if quantization.per == "head" else 1
            self.calibration = torch.zeros(layers, heads, quantization.groups, dtype=torch.float32, device="cpu")
            self.uncalibrated = set(range(layers))
            # A tensor for each layer: slices of one would differ in alignment, and so compile different kernels.
            self.scales = [scale.to(device, copy=True) for scale in self.calibration]
            self.layers = [QuantizedKV(codes[n], format, self.scales[n]) for n in range(layers)]
            self.blanks = [E4M3_NAN if format == "fp8_e4m3" else None]
            if format == "int8":  # It has no NaN, so its blank is a row of codes that no real token comes to.
                numbers = torch.arange(self.heads * features, device=device).view(self.heads, features)
                self.pattern = ((numbers * 37 + 11) % 127).to(torch.uint8)

    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in self.paged:
            tensor[:, targets] = tensor[:, sources]

    def blank(self, slots: Tensor) -> None:
        """Erases these slots in every layer, so that a token that never comes is not their last holder's."""
        for tensor, blank in zip(self.paged, self.blanks, strict=True):
            if blank is not None:
                _by_slot(tensor).index_fill_(1, slots, blank)
        if self.pattern is not None:
            _by_slot(self.paged[0])[:, slots] = self.pattern

    def holds_pattern(self, slots: Tensor, layers: int | slice) -> Tensor:
        """[(layers,) slots]: which are still blank, in a store that has no NaN."""
        assert self.pattern is not None
        return _by_slot(self.paged[0])[layers][..., slots, :, :].eq(self.pattern).flatten(-2).all(-1)

    def widened(self, name: str, layer: int, place: int, sample: Any, headroom: float) -> Tensor | None:
        """The calibration, with the scales at this layer's place grown to cover `sample`. It is not set yet."""
        if self.calibration is None or self.quantization is None:
            return None
        check_dense(name, sample)
        if not sample.is_floating_point() or sample.shape[-2:] != (self.heads, self.features) or not sample.numel():
            raise ValueError(
                f"{name} must hold one or more float tokens [..., {self.heads}, {self.features}], "
                f"not {sample.dtype} {list(sample.shape)}"
            )
        _, heads, groups = self.calibration.shape
        peaks = sample.detach().reshape(-1, heads, groups, self.features // groups).abs().amax((0, 3))
        scales = peaks.cpu().float() * headroom / encoding_of(self.quantization.format).highest
        if not scales.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity in layer {layer}, so it gives no range to calibrate to")
        calibration = self.calibration.clone()
        calibration[place] = calibration[place].maximum(scales).clamp(min=EMPTY_SCALE)
        return calibration


def set_calibrations(calibrations: Mapping[Store, Tensor]) -> None:
    """In every store or in none, and in place, for the graphs that read the scales."""
    before = {store: store.calibration for store in calibrations if store.calibration is not None}
    try:
        _set_calibrations(calibrations)
    except BaseException:
        _set_calibrations(before)
        raise


def _set_calibrations(calibrations: Mapping[Store, Tensor]) -> None:
    missing = [{layer for layer, scale in enumerate(new) if not scale.all()} for new in calibrations.values()]
    scales = [scale for store in calibrations for scale in store.scales]
    foreach_copy_(scales, [scale for new in calibrations.values() for scale in new])
    for (store, new), layers in zip(calibrations.items(), missing, strict=True):
        store.calibration, store.uncalibrated = new, layers


def _by_slot(paged: Tensor) -> Tensor:
    return paged.view(paged.shape[0], -1, *paged.shape[3:])


def _coefficients(rows: list[int], groups: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[layers, pages, page_size, heads, groups]. With groups, a head's tokens are neighbours, and so read together."""
    layers, pages, page_size, heads = rows
    if groups == 1:
        return torch.zeros(*rows, groups, dtype=dtype, device=device)
    return torch.zeros(layers, heads, pages, page_size, groups, dtype=dtype, device=device).movedim(1, 3)
