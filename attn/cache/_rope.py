"""`Rope`: a rotary position embedding, described by its frequencies."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from attn.cache import _checks as checks
from attn.core.checks import check_dense


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates pair m of a head's features by `position * frequencies[m]` radians. Other features stay as they are.

    Attributes:
        frequencies: One for each pair, on the tokens' device: a transformers model's `inv_freq`. Its dtype, float32
            or float64, is that of the angles.
        interleaved: Of n pairs, pair m is features (2m, 2m + 1) rather than (m, m + n).
        first_feature: Where the pairs begin.
        magnitude: Multiplies the rotated features, as YaRN does.
    """

    frequencies: Tensor
    _: KW_ONLY
    interleaved: bool = False
    first_feature: int = 0
    magnitude: float = 1.0

    def __post_init__(self) -> None:
        frequencies = self.frequencies
        check_dense("frequencies", frequencies)
        if frequencies.dtype not in (torch.float32, torch.float64) or frequencies.ndim != 1 or not len(frequencies):
            raise ValueError(
                f"frequencies must be float32 or float64 [pairs], not {frequencies.dtype} {list(frequencies.shape)}"
            )
        if not isinstance(self.interleaved, bool):
            raise ValueError(f"interleaved must be a bool, not {self.interleaved!r}")
        checks.integer("first_feature", self.first_feature, 0)
        checks.positive("magnitude", self.magnitude)

    @classmethod
    def from_theta(
        cls,
        features: int,
        theta: float = 10000.0,
        *,
        interleaved: bool = False,
        first_feature: int = 0,
        device: torch.device | str | None = None,
    ) -> "Rope":
        """The usual frequencies, `theta ** (-2m / features)`, in float32."""
        frequencies = geometric_frequencies(features, theta, "cpu").float()
        device = torch.get_default_device() if device is None else device
        return cls(frequencies.to(device), interleaved=interleaved, first_feature=first_feature)


def geometric_frequencies(features: int, theta: float, device: torch.device | str) -> Tensor:
    if checks.integer("features", features, 2) % 2:
        raise ValueError(f"RoPE turns pairs, so it needs an even number of features, not {features}")
    exponents = torch.arange(0, features, 2, dtype=torch.float64, device=device) / features
    return checks.positive("theta", theta) ** -exponents
