from unittest import mock

import pytest
import torch

from tests.harness.case import DEVICE, GPU

transformers = pytest.importorskip("transformers")

from examples import generate, perplexity  # noqa: E402
from examples.serving.engine import Engine  # noqa: E402
from examples.serving.model import PagedLlama  # noqa: E402

PREFIX = list(range(3, 24))
PROMPTS = [[*PREFIX, 50], [*PREFIX, 60, 61, 62], [7], PREFIX, [*range(90, 40, -1)], [*PREFIX, 50]]
NEW_TOKENS = 12


@pytest.fixture(scope="module")
def llama():
    """Weights this large make attention sharp, so that a wrong key changes the tokens."""
    config = transformers.LlamaConfig(
        vocab_size=100, hidden_size=128, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.15, eos_token_id=None,
    )  # fmt: skip
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval().to(DEVICE)


@pytest.fixture(scope="module")
def expected(llama):
    return [generate.transformers_reply(llama, prompt, NEW_TOKENS) for prompt in PROMPTS]


def run(llama, pages, stops=(), prompts=PROMPTS):
    engine = Engine(PagedLlama(llama, pages=pages, page_size=4, max_batch=3), step_tokens=24)
    requests = sorted(engine.generate(prompts, NEW_TOKENS, stops), key=lambda request: request.number)
    assert engine.cache.free_pages == pages
    return [request.reply for request in requests], engine.tally


def test_tokens_equal_transformers_and_prefixes_are_computed_once(llama, expected):
    replies, tally = run(llama, pages=64)
    assert replies == expected
    assert tally["tokens computed"] <= sum(len(prompt) + NEW_TOKENS - 1 for prompt in PROMPTS) - 2 * len(PREFIX)
    assert (tally["graph replays"] > 0) == GPU


def test_requests_are_put_back_when_pages_run_out(llama, expected):
    replies, tally = run(llama, pages=16)
    assert replies == expected
    assert tally["requests put back"] > 0


def test_a_failed_run_leaves_nothing_to_the_next(llama, expected):
    engine = Engine(PagedLlama(llama, pages=64, page_size=4, max_batch=3), step_tokens=24)
    failing = mock.patch.object(llama.model.layers[1].mlp, "forward", side_effect=torch.OutOfMemoryError)
    with failing, pytest.raises(torch.OutOfMemoryError):
        list(engine.generate(PROMPTS, NEW_TOKENS, ()))
    assert engine.cache.free_pages == 64
    assert [request.reply for request in engine.generate(PROMPTS[2:3], NEW_TOKENS, ())] == expected[2:3]


def test_a_stop_token_ends_a_reply(llama, expected):
    stop = expected[0][3]
    replies, _ = run(llama, pages=64, stops=[stop])
    assert replies == [reply[: reply.index(stop) + 1] if stop in reply else reply for reply in expected]


@pytest.mark.parametrize("prompt", [[], [1] * 5])
def test_a_prompt_that_cannot_fit(llama, prompt):
    with pytest.raises(ValueError, match=f"prompt 2 has {len(prompt)} tokens"):
        run(llama, pages=4, prompts=[[1], prompt])


def test_perplexity_is_transformers_and_passes_through_the_codes(llama):
    windows = torch.randint(100, (3, 30), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    formats = {name: perplexity.FORMATS[name] for name in ("unquantized", "int8+fp8-layer", "int4")}
    plain, eight, four = perplexity.measure(llama, windows, formats)
    assert plain.perplexity == pytest.approx(llama(windows[1:], labels=windows[1:]).loss.exp().item(), rel=1e-4)
    assert 1e-5 < abs(eight.perplexity / plain.perplexity - 1) < 0.1
    assert (plain.bits, eight.bits, four.bits) == (32, 8, 8)  # in heads of 32, four pairs of coefficients double int4


@pytest.mark.parametrize(
    ("main", "arguments", "message"),
    [
        (generate.main, ["--pages", "0"], "must be at least 1"),
        (generate.main, ["--device", "abacus"], "--device abacus cannot be used"),
        (perplexity.main, ["missing.txt"], "missing.txt does not exist"),
    ],
)
def test_bad_arguments(main, arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.download
def test_smollm(capsys):
    generate.main([*generate.PROMPTS[:2], "--new-tokens", "8", "--check"])
    printed = capsys.readouterr().out
    assert "Paris" in printed
    assert "Every token equals transformers'." in printed
