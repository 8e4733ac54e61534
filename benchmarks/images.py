"""The line that weighs a forward pass of transformers' Gemma 3 over a long prompt with images, at two lengths."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from attn import dispatch
from attn.integrations.transformers import register
from benchmarks.check import checked_difference
from benchmarks.installed import installed
from benchmarks.memory import GROWTH, GROWTH_METRIC, warm_peak_bytes
from benchmarks.records import AUTO, Figure, Line, Options, Row

IMAGES = 4
IMAGE_TOKEN = 255  # the last of the vocabulary
PATCH = 4
PADDED_SHARE = 0.05


@dataclass(frozen=True)
class ImagesLine(Line):
    """The model is so narrow that a mask of all pairs, at a byte each, would outweigh everything else."""

    name: str
    length: int
    image_side: int = 16  # in tokens
    window: int = 1024
    device: str = "cuda"

    def model(self) -> torch.nn.Module:
        transformers = installed("transformers")
        register()
        widths = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
        text = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "use_cache": False}
        text |= {"head_dim": 128, "num_key_value_heads": 1, "sliding_window": self.window}
        vision = {"num_hidden_layers": 1, "image_size": self.image_side * PATCH, "patch_size": PATCH}
        config = transformers.Gemma3Config(
            text_config={**widths, **text, "vocab_size": IMAGE_TOKEN + 1},
            vision_config={**widths, **vision, "vision_use_head": False},
            mm_tokens_per_image=self.image_side**2,
            image_token_index=IMAGE_TOKEN,
        )
        torch.manual_seed(0)
        with torch.device(self.device):
            return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()

    def inputs(self, length: int) -> dict[str, Tensor]:
        """One row, padded on the left, with its images spread evenly."""
        generator, pixels = torch.Generator().manual_seed(0), self.image_side * PATCH
        tokens = torch.randint(1, IMAGE_TOKEN, (1, length), generator=generator)
        for number in range(1, IMAGES + 1):
            tokens.narrow(1, number * length // (IMAGES + 1), self.image_side**2).fill_(IMAGE_TOKEN)
        inputs = {
            "input_ids": tokens,
            "attention_mask": (torch.arange(length)[None] >= PADDED_SHARE * length).long(),
            "token_type_ids": (tokens == IMAGE_TOKEN).long(),
            "pixel_values": torch.randn(IMAGES, 3, pixels, pixels, generator=generator).bfloat16(),
        }
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}

    def measure(self, options: Options) -> Iterator[Row]:
        model, long, short = self.model(), self.inputs(self.length), self.inputs(self.length // GROWTH)

        @torch.no_grad()
        def logits(inputs: dict[str, Tensor], last: int = 1) -> Tensor:
            return model(**inputs, logits_to_keep=last).logits

        checked = partial(logits, short, self.length // GROWTH // 2)
        model.set_attn_implementation("eager")
        theirs = checked()
        model.set_attn_implementation("attn")
        errors = {"from eager": checked_difference("the logits", checked(), theirs)}
        with dispatch.recording() as launches:
            peak, short_peak = (warm_peak_bytes(partial(logits, each), self.device) for each in (long, short))
        figure = Figure(kernel="+".join(dict.fromkeys(name for _, name in launches)), errors=errors)
        yield Row(
            self.name, "peak for each pair of tokens", "bytes", AUTO, replace(figure, value=peak / self.length**2)
        )
        yield Row(self.name, GROWTH_METRIC, "x", AUTO, replace(figure, value=peak / short_peak))
