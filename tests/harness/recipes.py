"""Runs a case on quantized keys and values, and holds it to attention on the numbers that they stand for."""

import torch

import attn
from attn import QuantizedKV
from tests.harness.call import arguments
from tests.harness.case import GPU, make_inputs


def by(format, per="token", groups=1):
    return lambda tensor: QuantizedKV.quantize(tensor, format, per=per, groups=groups)


def as_is(tensor):
    return tensor


def poisoned(quantized, unused):
    """NaN wherever an unused slot can hold it."""
    if isinstance(quantized, torch.Tensor):
        return quantized.masked_fill(unused[..., None], torch.nan)
    quantized.codes.view(torch.uint8)[unused] = 0xFF
    for coefficients in (quantized.scale, quantized.shift):
        if coefficients is not None and coefficients.ndim == 4:
            coefficients[unused] = torch.nan
    return quantized


def numbers(kv):
    return kv.double() if isinstance(kv, torch.Tensor) else kv.dequantize(torch.float64)


def check_recipe(case, make_key, make_value, backend):
    inputs = make_inputs(case)
    unused = inputs.key.isnan().any(-1)
    # Rows of many sizes, so that a coefficient taken from the wrong row shows.
    sizes = torch.rand(*unused.shape, 1, generator=torch.Generator().manual_seed(0)).to(inputs.key) + 0.5
    key = poisoned(make_key(inputs.key.nan_to_num(0) * sizes), unused)
    value = poisoned(make_value((inputs.value.nan_to_num(0) + 1) * sizes / 64), unused)
    given = arguments(case, inputs)[1]
    options = {name: given[name] for name in ("attn_bias", "scale", "softcap", "sinks")} | {"return_lse": True}

    expected = attn.memory_efficient_attention(inputs.query.double(), numbers(key), numbers(value), **options)
    tolerance = 1e-5 if case.dtype == torch.float32 else 1e-2
    for _ in range(2 if backend == "reference" or GPU else 1):  # the second call reuses the first's plan
        out, lse = attn.memory_efficient_attention(inputs.query, key, value, **options, op=backend)
        assert out.dtype == case.dtype
        torch.testing.assert_close(out.double(), expected[0], atol=tolerance / 64, rtol=tolerance)
        torch.testing.assert_close(lse.double(), expected[1], atol=tolerance, rtol=0)
