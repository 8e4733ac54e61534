import pytest
import torch

import attn
from attn.api.repeated import RepeatedAttention
from attn.bias import SequenceMask

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def test_each_call_gives_the_bits_of_a_call_of_its_own():
    torch.manual_seed(0)
    mask = SequenceMask(key_starts=torch.tensor([0, 3], dtype=torch.int32, device=DEVICE), causal=True)
    repeated = RepeatedAttention(mask)

    def new(*shape):
        return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)

    def check(query, key, value, scale=None):
        expected = attn.memory_efficient_attention(*(x.transpose(1, 2) for x in (query, key, value)), mask, scale=scale)
        assert torch.equal(repeated(query, key, value, scale, None), expected)

    for keys in (40, 40, 41, 300):
        check(new(2, 4, 1, 64), new(2, 2, keys, 64), new(2, 2, keys, 64))
    query, key, value = new(2, 4, 1, 64), new(2, 2, 300, 64), new(2, 300, 2, 64).transpose(1, 2)
    for arguments in [(key, value), (key, value, 0.5), (key, key), (key, value), (key, torch._neg_view(value))]:
        check(query, *arguments)
    with pytest.raises(ValueError, match="value"):
        repeated(query, key, value[:, :, 1:], None, None)


def test_a_call_that_needs_a_gradient_gets_it():
    repeated, x = RepeatedAttention(None), torch.randn(1, 2, 5, 16, device=DEVICE, requires_grad=True)
    with torch.no_grad():
        assert not repeated(x, x, x, None, None).requires_grad
    assert repeated(x, x, x, None, None).requires_grad


@torch.no_grad()
def test_a_repeat_is_not_taken_for_a_call_that_only_compares_equal():
    repeated, x = RepeatedAttention(None), torch.randn(1, 2, 5, 16, device=DEVICE)
    softcap = torch.tensor(1.0)
    before = repeated(x, x, x, 1.0, softcap)
    softcap += 4
    assert not torch.equal(repeated(x, x, x, 1.0, softcap), before)
    assert torch.equal(repeated(x, x, x, 1.0, 1.0), before)
    with pytest.raises(ValueError, match="scale must be a finite number"):
        repeated(x, x, x, 1 + 0j, 1.0)
