"""The memory of a paged cache's keys, or of its values, and the formats that it can have."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from attn.api.checks import check_dense
from attn.cache import _checks as checks
from attn.core.quantized import Format, Granularity, QuantizedKV, encoding_of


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
    """All layers lie in one tensor, [layer, page, row, head, width], so one operation copies a page in them all."""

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
            self.layers = [QuantizedKV(codes[n], format, *(t[n] for t in self.paged[1:])) for n in range(layers)]
        else:
            heads = self.heads if quantization.per == "head" else 1
            self.calibration = torch.zeros(layers, heads, quantization.groups, dtype=torch.float32, device="cpu")
            self.uncalibrated = set(range(layers))
            # A tensor for each layer: slices of one would differ in alignment, and so compile different kernels.
            self.scales = [scale.to(device, copy=True) for scale in self.calibration]
            self.layers = [QuantizedKV(codes[n], format, self.scales[n]) for n in range(layers)]

    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in self.paged:
            tensor[:, targets] = tensor[:, sources]

    def widened(self, name: str, layer: int, sample: Any, headroom: float) -> Tensor | None:
        """The calibration, with this layer's scales grown to cover `sample`. Nothing changes until it is set."""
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
        calibration[layer] = calibration[layer].maximum(scales).clamp(min=torch.finfo(torch.float32).tiny)
        return calibration

    def set_calibration(self, calibration: Tensor) -> None:
        """In place, for the graphs that read the scales."""
        self.calibration = calibration
        self.uncalibrated = {layer for layer, scale in enumerate(calibration) if not scale.all()}
        for scale, new in zip(self.scales, calibration, strict=True):
            scale.copy_(new)


def _coefficients(rows: list[int], groups: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[layers, pages, page_size, heads, groups]. With groups, a head's tokens are neighbours, and so read together."""
    layers, pages, page_size, heads = rows
    if groups == 1:
        return torch.zeros(*rows, groups, dtype=dtype, device=device)
    return torch.zeros(layers, heads, pages, page_size, groups, dtype=dtype, device=device).movedim(1, 3)
