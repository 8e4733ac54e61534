"""Lines that time a training step of a transformers model, with `attn_implementation` set to "attn" and to "sdpa"."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from attn import dispatch
from attn.integrations.transformers import register
from benchmarks.attempts import Refused
from benchmarks.check import checked_difference
from benchmarks.meters import HostClock, median_seconds, peak_bytes, synchronize
from benchmarks.records import AUTO, Figure, Line, Options, Row

BATCHES = ("plain", "padded", "packed")
IMPLEMENTATIONS = ("sdpa", "attn")
REAL_SHARE = 0.75  # of a padded row
DOCUMENT_SHARES = (0.31, 0.02, 0.18, 0.05, 0.01, 0.22, 0.07, 0.03, 0.11)


class Llama(NamedTuple):
    """A sixteenth of Llama 3 8B: its width, 2 of its 32 layers, and a vocabulary that keeps its share of the work."""

    hidden_size: int = 4096
    intermediate_size: int = 14336
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    num_hidden_layers: int = 2
    vocab_size: int = 8192
    max_position_embeddings: int = 8192


def model_of(shape: Llama, device: str) -> torch.nn.Module:
    if importlib.util.find_spec("transformers") is None:
        raise Refused("transformers is not installed")
    from transformers import AutoModelForCausalLM, LlamaConfig

    register()
    with torch.device(device):
        return AutoModelForCausalLM.from_config(LlamaConfig(**shape._asdict(), use_cache=False), dtype=torch.bfloat16)


_model = functools.cache(model_of)  # what was compiled for one model would not serve another


def _loss(model: torch.nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch).loss


@dataclass(frozen=True)
class TrainingLine(Line):
    batch: str
    compiled: bool
    shape: Llama = Llama()  # noqa: RUF009
    device: str = "cuda"

    @property
    def name(self) -> str:
        return f"llama-{self.batch}{'-compiled' if self.compiled else ''}"

    def inputs(self) -> dict[str, Tensor]:
        length = self.shape.max_position_embeddings
        tokens = torch.randint(self.shape.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
        positions = torch.arange(length)[None]
        inputs = {"input_ids": tokens, "labels": tokens.clone(), "position_ids": positions}
        if self.batch == "padded":
            real = positions < REAL_SHARE * length
            inputs |= {"attention_mask": real.long(), "labels": tokens.where(real, -100)}
        elif self.batch == "packed":
            starts = (torch.tensor([0, *DOCUMENT_SHARES[:-1]]).cumsum(0) * length).long()
            inputs["position_ids"] = positions - starts[torch.bucketize(positions, starts, right=True) - 1]
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}

    def steps(self) -> dict[str, Callable[[], Tensor]]:
        """Forward, backward and AdamW, by implementation. Each returns the gradient of the first key projection."""
        model = _model(self.shape, self.device).train()
        # A rate of 0 does all the work, and leaves both implementations the same weights.
        optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
        loss = torch.compile(_loss, fullgraph=True, dynamic=False) if self.compiled else _loss
        inputs = self.inputs()

        def step(implementation: str) -> Tensor:
            model.config._attn_implementation = implementation
            loss(model, inputs).backward()
            gradient = model.model.layers[0].self_attn.k_proj.weight.grad
            optimizer.step()
            optimizer.zero_grad()
            return gradient

        return {name: functools.partial(step, name) for name in IMPLEMENTATIONS}

    def measure(self, options: Options) -> Iterator[Row]:
        steps = self.steps()
        with dispatch.recording() as launches:
            theirs, ours = (steps[name]() for name in IMPLEMENTATIONS)
        difference = checked_difference("a gradient", ours, theirs)
        figure = Figure(kernel="+".join(dict.fromkeys(name for _, name in launches)), errors={"dk_proj": difference})

        # A step is timed to its end, host and all: both implementations wait for the GPU as they build a mask.
        clocks = {name: HostClock(functools.partial(_finish, step)) for name, step in steps.items()}
        times = {name: seconds * 1000 for name, seconds in median_seconds(clocks, options.seconds).items()}
        peaks = {name: peak_bytes(step, self.device) / (1 << 20) for name, step in steps.items()}
        for metric, unit, values in (("step", "ms", times), ("peak beyond weights and optimizer", "MiB", peaks)):
            peers = {"sdpa": Figure(values["sdpa"])}
            yield Row(self.name, metric, unit, AUTO, replace(figure, value=values["attn"]), peers)

    def warm_up(self, options: Options) -> None:
        for step in self.steps().values():
            _finish(step)


def _finish(step: Callable[[], object]) -> None:
    step()
    synchronize()
