"""The keyword `deterministic`."""

import contextlib
import dataclasses

import pytest
import torch

import attn
from attn import dispatch
from attn.backends.base import Refusal
from attn.backends.reference import REFERENCE
from attn.bias import TopKMask
from attn.core.scatter import add_at
from tests.api.plain import DEVICES, deterministic, normal, qkv

attention = attn.memory_efficient_attention
CHOICES = [(None, False, False), (None, True, True), (True, False, True), (False, True, False)]


def by_autograd(function):
    return lambda *inputs, **options: function(*inputs, **options).sum().backward()


def by_hand(backward):
    def run(*inputs, **options):
        out, lse = attn.memory_efficient_attention_forward_requires_grad(*inputs)
        backward(out, out, lse, *inputs, **options)

    return run


@pytest.mark.parametrize(
    "run",
    [
        by_autograd(attention),
        by_autograd(lambda *inputs, **options: attn.memory_efficient_attention_partial(*inputs, **options)[0]),
        by_autograd(torch.compile(attention, backend="aot_eager", fullgraph=True)),
        by_hand(attn.attention_backward),
        by_hand(attn.memory_efficient_attention_backward),
    ],
    ids=["eager", "partial", "compiled", "attention_backward", "memory_efficient_attention_backward"],
)
def test_the_keyword_overrules_torchs_flag_in_the_backward_pass(run, monkeypatch):
    racing = dataclasses.replace(REFERENCE, name="racing", refusals=lambda spec: [Refusal("no")] * spec.deterministic)
    monkeypatch.setattr(dispatch, "PRIORITY", [racing, REFERENCE])
    for keyword, flag, repeats in CHOICES:
        with deterministic() if flag else contextlib.nullcontext(), dispatch.recording() as launches:
            run(*qkv(grad=True), deterministic=keyword)
        assert launches[-1] == ("backward", "reference")
        assert launches[-1].implementation == ("reference" if repeats else "racing")


@pytest.mark.parametrize(("keyword", "flag", "repeats"), CHOICES)
def test_explain_takes_it(keyword, flag, repeats):
    query, mask = torch.zeros(1, 4, 4, 64, dtype=torch.bfloat16), TopKMask(torch.zeros(1, 4, 3, dtype=torch.int32))
    with deterministic() if flag else contextlib.nullcontext():
        chosen = attn.explain(query, query, query, mask, deterministic=keyword, target="sm_90")
    assert chosen.backward == ("reference" if repeats else "triton_tiled")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("device", DEVICES)
def test_keys_that_many_queries_gather_get_the_same_bits_every_time(device):
    inputs = qkv(1, 256, 2, 32, device=device, dtype=torch.float32, grad=True)
    mask = TopKMask(torch.randint(8, (1, 256, 16), device=device))
    first, *others = (torch.autograd.grad(attention(*inputs, mask, deterministic=True).sum(), inputs) for _ in range(4))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize("device", DEVICES)
def test_add_at_sums_repeats_into_a_view(device):
    total = normal(6, 5, 8, device=device, dtype=torch.float32)[1:, :, ::2].transpose(0, 1)
    indices = torch.tensor([[4], [0], [4]], device=device), torch.tensor([2, 2], device=device)
    addends = normal(3, 1, 4, device=device, dtype=torch.float32)
    expected = total.index_put(indices, addends, accumulate=True)
    add_at(total, indices, addends)
    torch.testing.assert_close(total, expected)
