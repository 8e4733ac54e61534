"""A transformers Llama whose layers attend through a `PagedKVCache`."""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, LlamaForCausalLM, PreTrainedTokenizerBase

import attn
from attn.cache import PagedKVCache, Rope, Step

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama model's name or folder (%(default)s)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="(%(default)s)")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="(%(default)s)")


def count(text: str) -> int:
    """An argument's type."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def load(arguments: argparse.Namespace) -> tuple[LlamaForCausalLM, PreTrainedTokenizerBase]:
    try:
        torch.empty(0, device=arguments.device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"--device {arguments.device} cannot be used: {error}") from error
    if (kind := AutoConfig.from_pretrained(arguments.model).model_type) != "llama":
        raise ValueError(f"--model must be a Llama model, but {arguments.model} is {kind}")
    llama = LlamaForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, arguments.dtype))
    return llama.to(arguments.device), AutoTokenizer.from_pretrained(arguments.model)


class PagedLlama:
    """Borrows the model's weights and replaces its attention. The options are those of `PagedKVCache`."""

    def __init__(self, llama: LlamaForCausalLM, **options) -> None:
        config, rotary = llama.config, llama.model.rotary_emb
        if rotary.rope_type in ("dynamic", "longrope"):
            raise ValueError(f"RoPE must have fixed frequencies, but this model's type is {rotary.rope_type!r}")
        self.llama = llama
        self.rope = Rope(rotary.inv_freq.float(), magnitude=rotary.attention_scaling)
        self.cache = PagedKVCache(
            layers=config.num_hidden_layers,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            dtype=llama.dtype,
            device=llama.device,
            **options,
        )

    @torch.no_grad()
    def logits(self, tokens: Tensor, step: Step, rows: Tensor | slice = slice(None)) -> Tensor:
        """Appends the packed `tokens` of a step, and predicts what follows those in `rows`."""
        decoder = self.llama.model
        hidden = decoder.embed_tokens(tokens)[None]
        for number, layer in enumerate(decoder.layers):
            hidden = hidden + self._attend(number, layer.self_attn, layer.input_layernorm(hidden), step)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self.llama.lm_head(decoder.norm(hidden[0, rows]))

    def _attend(self, layer: int, weights: torch.nn.Module, hidden: Tensor, step: Step) -> Tensor:
        projections = weights.q_proj, weights.k_proj, weights.v_proj
        query, key, value = (project(hidden).unflatten(-1, (-1, weights.head_dim)) for project in projections)
        self.cache.append(layer, key, value, step, query=query, rope=self.rope, out=query)
        out = attn.memory_efficient_attention(query, *self.cache[layer], step.mask, scale=weights.scaling)
        return weights.o_proj(out.flatten(2))

    def tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self.cache.device)
