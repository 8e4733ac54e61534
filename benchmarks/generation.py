"""Lines that time transformers' `generate` on a model so small that the host sets its pace."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel

from attn import dispatch
from benchmarks.check import checked_difference
from benchmarks.host import WITHOUT_CUDNN
from benchmarks.meters import HostClock, median_seconds, synchronize
from benchmarks.records import AUTO, Figure, Line, Options, Row
from benchmarks.training import IMPLEMENTATIONS, Llama, model_of

SMALL = Llama(896, 4864, num_attention_heads=14, num_key_value_heads=2, num_hidden_layers=24)  # Qwen2.5 0.5B's layers


@dataclass(frozen=True)
class GenerationLine(Line):
    """Prompts after the first are padded on the left. Each turn's are longer, so that no length comes twice."""

    batch: int
    shape: Llama = SMALL
    prompt: int = 700
    new_tokens: int = 16
    device: str = "cuda"

    @property
    def name(self) -> str:
        return f"host-generate-{self.batch}"

    def generate(self, model: Any, implementation: str, length: int, tokens: int, **options: Any) -> Any:
        prompts = torch.randint(self.shape.vocab_size, (self.batch, length), generator=torch.Generator().manual_seed(0))
        real = torch.arange(length) >= torch.arange(self.batch)[:, None] * length // (2 * self.batch)
        options |= {"attention_mask": real.long().to(self.device), "min_new_tokens": tokens, "max_new_tokens": tokens}
        model.set_attn_implementation(implementation)
        with sdpa_kernel(WITHOUT_CUDNN):
            return model.generate(prompts.to(self.device), do_sample=False, use_cache=True, pad_token_id=0, **options)

    def checked(self, model: Any) -> Figure:
        """Both are made to choose the same tokens, so that their logits can be compared."""
        forced = {"prefix_allowed_tokens_fn": lambda *_: [1], "output_logits": True, "return_dict_in_generate": True}
        with dispatch.recording() as launches:
            theirs, ours = (self.generate(model, name, self.prompt, 3, **forced).logits for name in IMPLEMENTATIONS)
        difference = checked_difference("the logits", torch.stack(ours), torch.stack(theirs))
        kernel = "+".join(dict.fromkeys(launch.implementation for launch in launches))
        return Figure(kernel=kernel, errors={"logits": difference})

    def measure(self, options: Options) -> Iterator[Row]:
        model = model_of(self.shape, self.device).eval()
        figure = self.checked(model)

        def turn(implementation: str, lengths: Iterator[int]) -> None:
            self.generate(model, implementation, next(lengths), self.new_tokens)
            synchronize()

        lengths = partial(itertools.count, self.prompt, self.new_tokens)
        clocks = {name: HostClock(partial(turn, name, lengths())) for name in IMPLEMENTATIONS}
        seconds = median_seconds(clocks, 8 * options.seconds)  # a turn is long, and turns differ by a tenth
        times = {name: each * 1000 / self.new_tokens for name, each in seconds.items()}
        figure.value = times["attn"]
        yield Row(self.name, "for each new token", "ms", AUTO, figure, {"sdpa": Figure(times["sdpa"])})

    def warm_up(self, options: Options) -> None:
        self.checked(model_of(self.shape, self.device).eval())
