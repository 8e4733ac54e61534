"""Measures what `precision=` costs a language model: the error of each layer's attention, and perplexity."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AttentionInterface, LlamaForCausalLM

import attn
from benchmarks.fp8 import plain_attention, relative_error
from examples.perplexity import spread_windows
from examples.serving.model import add_model_arguments, count, load

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def with_precision(precision: str | None) -> Attend:
    causal = attn.bias.LowerTriangularMask()
    return lambda query, key, value: attn.memory_efficient_attention(query, key, value, causal, precision=precision)


METHODS: dict[str, Attend] = {
    "unquantized": with_precision(None),
    "per-tensor fp8": lambda query, key, value: plain_attention(query, key, value, True, True).to(query.dtype),
    "fp8": with_precision("fp8"),
    "int8_fp8": with_precision("int8_fp8"),
}


@torch.no_grad()
def perplexity(llama: LlamaForCausalLM, windows: Tensor, attend: Attend) -> float:
    def attention(module, query, key, value, mask, **_):
        return attend(*(tensor.transpose(1, 2) for tensor in (query, key, value))), None

    AttentionInterface.register("under_study", attention)
    llama.set_attn_implementation("under_study")
    return torch.stack([llama(window[None], labels=window[None]).loss for window in windows]).mean().exp().item()


def layer_errors(llama: LlamaForCausalLM, window: Tensor) -> dict[str, list[float]]:
    """Every method gets the unquantized model's own Q, K and V, so errors do not compound."""
    errors = defaultdict(list)

    def compare(*operands: Tensor) -> Tensor:
        exact = plain_attention(*operands, causal=True)
        for name, attend in METHODS.items():
            errors[name].append(relative_error(attend(*operands), exact))
        return exact.to(operands[0].dtype)

    perplexity(llama, window[None], compare)
    return errors


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.precision", description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--windows", type=count, default=4, help="of Python's reference, to score (%(default)s)")
    parser.add_argument("--context", type=count, default=1024, help="tokens in a window (%(default)s)")
    arguments = parser.parse_args(argv)
    try:
        llama, tokenizer = load(arguments)
        tokens = tokenizer("\n".join(topics.values()), verbose=False).input_ids
        windows = spread_windows(tokens, arguments.windows, arguments.context).to(llama.device)
        errors, baseline = layer_errors(llama, windows[0]), None
        print(f"{'attention':<16}{'mean error':>12}{'worst layer':>13}{'perplexity':>12}{'change':>10}", flush=True)
        for name, attend in METHODS.items():
            result = perplexity(llama, windows, attend)
            baseline = baseline or result
            row = f"{statistics.mean(errors[name]):>12.2%}{max(errors[name]):>13.2%}"
            print(f"{name:<16}{row}{result:>12.3f}{result / baseline - 1:>+10.2%}", flush=True)
    except (ValueError, OSError, NotImplementedError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
