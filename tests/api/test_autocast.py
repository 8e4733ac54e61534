"""Where autocast must not copy. `tests/ops/test_transforms.py` has the usual casts."""

import pytest
import torch

import attn
from attn import memory_efficient_attention as attention
from attn.api.arguments import make_call
from attn.bias import SequenceMask
from tests.api.plain import DEVICES, normal, with_gradients


def call_of(query, key, value, mask=None):
    return make_call(query, key, value, mask, 0.0, None, None, None, None, None, False)


def table(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("grad", [False, True])
def test_expanded_keys_stay_expanded(device, grad):
    query = normal(2, 3, 4, 64, device=device, dtype=torch.float32)
    key = normal(1, 9, 1, 64, device=device, dtype=torch.float32, grad=grad).expand(2, 9, 4, 64)
    with torch.autocast(device, torch.bfloat16):
        call = call_of(query, key, key)
    for cast in (call.key, call.value):
        assert torch.equal(cast, key.bfloat16())
        assert cast.untyped_storage().nbytes() == 9 * 64 * 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiles", [False, True])
def test_each_expanded_head_keeps_its_gradient(device, compiles):
    def function(query, key):
        with torch.autocast(device, torch.bfloat16):
            return attention(query, key, key)

    if compiles:
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    query = normal(2, 3, 4, 64, device=device, dtype=torch.float32, grad=True)
    key = normal(2, 9, 1, 64, device=device, dtype=torch.float32).expand(2, 9, 4, 64).requires_grad_()
    expected = with_gradients(lambda q, k: attention(q.bfloat16(), k.bfloat16(), k.bfloat16()), query, key)
    torch.testing.assert_close(with_gradients(function, query, key), expected, atol=0.03, rtol=0.03)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("kind", ["paged", "padded", "ends", "quantized keys"])
def test_a_cache_is_read_in_place_and_the_result_has_autocasts_dtype(device, dtype, kind):
    query = normal(2, 1, 4, 64, device=device, dtype=torch.bfloat16)
    key, value = normal(2, 2, 16, 2, 64, device=device, dtype=dtype)
    pages = {"block_tables": table([[1], [0]], device), "page_size": 16} if kind == "paged" else {}
    mask = SequenceMask(**{"key_ends" if kind == "ends" else "key_lengths": table([5, 16], device)}, **pages)
    key = attn.QuantizedKV.quantize(key, "int8") if kind == "quantized keys" else key
    expected = attention(query.to(dtype), key, value, mask, output_dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        assert call_of(query, key, value, mask).value is value
        for own in (query, query.to(dtype), query.to(dtype)):  # the last repeats a plan
            torch.testing.assert_close(attention(own, key, value, mask), expected)


@pytest.mark.parametrize(("queries", "grad"), [(8, False), (1, True)], ids=["self-attention", "training"])
def test_a_padded_batch_that_is_no_cache_is_cast(queries, grad):
    key, mask = torch.ones(1, 8, 2, 8, requires_grad=grad), SequenceMask(key_lengths=table([5], "cpu"))
    with torch.autocast("cpu", torch.bfloat16):
        assert call_of(torch.ones(1, queries, 2, 8), key, key, mask).key.dtype == torch.bfloat16
