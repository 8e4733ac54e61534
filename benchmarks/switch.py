"""Lines that time a step of an unchanged model, with the SDPA switch on and off."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from attn import dispatch, sdpa_switch
from benchmarks.check import checked_difference
from benchmarks.installed import installed
from benchmarks.meters import HostClock, median_seconds, synchronize
from benchmarks.records import AUTO, Figure, Line, Options, Row

Model = tuple[torch.nn.Module, Callable[[], Tensor]]  # and a call of it


def vit(images: int, side: int) -> Model:
    """timm's ViT-B/16."""
    model = installed("timm").create_model("vit_base_patch16_224", img_size=side).bfloat16()
    return model, functools.partial(model, torch.randn(images, 3, side, side, dtype=torch.bfloat16))


def flux(side: int = 64, words: int = 512, heads: int = 24) -> Model:
    """diffusers' FLUX.1 with 3 of its 57 blocks, on `side` x `side` patches.

    All are single-stream. The other kind's gradients have other strides, and with both, cuDNN faults in torch 2.11.
    """
    # It would import these two from among the peers, where they clash.
    build = installed("diffusers", without=("xformers", "flash_attn")).FluxTransformer2DModel
    model = build(num_layers=0, num_single_layers=3, num_attention_heads=heads).bfloat16()
    normal = functools.partial(torch.randn, dtype=torch.bfloat16)
    inputs = {
        "hidden_states": normal(1, side * side, 64),
        "encoder_hidden_states": normal(1, words, 4096),
        "pooled_projections": normal(1, 768),
        "timestep": torch.full((1,), 0.5),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, side, side))).float(),
        "txt_ids": torch.zeros(words, 3),
    }
    return model, lambda: model(**inputs).sample


class _SwitchedClock(HostClock):
    """Turning the switch is no part of a step."""

    def __init__(self, call: Callable[[], object], switch: Callable[[], contextlib.AbstractContextManager]) -> None:
        self.switch = switch
        super().__init__(call)

    def burst(self, calls: int) -> Callable[[], float]:
        with self.switch():
            return super().burst(calls)


@dataclass(frozen=True)
class SwitchLine(Line):
    name: str
    build: Callable[[], Model]
    trains: bool
    device: str = "cuda"

    def step(self) -> Callable[[], Tensor]:
        """It returns the model's output."""
        with torch.device(self.device):
            model, call = self.build()

        @torch.set_grad_enabled(self.trains)
        def step() -> Tensor:
            out = call()
            if self.trains:
                out.float().square().mean().backward()
                model.zero_grad()
            synchronize()
            return out.detach()

        return step

    def measure(self, options: Options) -> Iterator[Row]:
        step, switch = self.step(), functools.partial(sdpa_switch, always=self.device == "cpu")
        theirs = step()
        with switch(), dispatch.recording() as launches:
            difference = checked_difference("the output", step(), theirs)
        clocks = {AUTO: _SwitchedClock(step, switch), "sdpa": HostClock(step)}
        times = {name: seconds * 1000 for name, seconds in median_seconds(clocks, 3 * options.seconds).items()}
        kernel = "+".join(dict.fromkeys(name for _, name in launches))
        ours = Figure(times[AUTO], kernel, errors={"from sdpa": difference})
        yield Row(self.name, "step", "ms", AUTO, ours, {"sdpa": Figure(times["sdpa"])})


MODELS = {"vit-224": functools.partial(vit, 128, 224), "vit-512": functools.partial(vit, 16, 512), "flux": flux}
LINES = [
    SwitchLine(f"switch-{name}-{'train' if trains else 'infer'}", build, trains)
    for name, build in MODELS.items()
    for trains in (True, False)
]
