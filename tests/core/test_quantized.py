import copy
import io
import pickle

import pytest
import torch

import attn
from attn import QuantizedKV
from tests.cache.plain import lost
from tests.harness.case import DEVICE

FORMATS = ("int8", "fp8_e4m3", "int4")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("per", "groups", "shape"),
    [("layer", 1, [1]), ("layer", 4, [1, 4]), ("head", 1, [3, 1]), ("token", 1, [2, 5, 3, 1]), ("token", 4, None)],
)
def test_rounding_is_to_the_nearest_code(format, per, groups, shape):
    tensor = normal(2, 5, 3, 32)
    quantized = QuantizedKV.quantize(tensor, format, per=per, groups=groups)
    assert quantized.shape == tensor.shape
    assert list(quantized.scale.shape) == (shape or [2, 5, 3, 4])
    step = quantized.scale.float().repeat_interleave(32 // groups, -1)
    bound = torch.maximum(tensor.abs() / 16, step / 1024) if format == "fp8_e4m3" else step / 2
    assert ((quantized.dequantize() - tensor).abs() <= bound * 1.02).all()


@pytest.mark.parametrize(("format", "ends"), [("int8", (-127, 127)), ("fp8_e4m3", (-448, 448)), ("int4", (0, 15))])
def test_values_past_the_range_saturate(format, ends):
    quantized = QuantizedKV.quantize(torch.tensor([[-1e9, torch.inf]]), format, scale=torch.tensor(2.0))
    assert quantized.dequantize().tolist() == [[2 * end for end in ends]]


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_and_empty_tensors(format):
    assert not QuantizedKV.quantize(torch.zeros(1, 2, 2, 8), format).dequantize().any()
    for per in ("layer", "head", "token"):
        assert QuantizedKV.quantize(torch.zeros(1, 0, 2, 8), format, per=per).dequantize().shape == (1, 0, 2, 8)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    "transform", [lambda function: function, compiled, torch.vmap], ids=["eager", "compile", "vmap"]
)
@pytest.mark.parametrize(
    ("value", "scale", "message"), [(1, 0, "fixed scale"), (1, torch.inf, "fixed scale"), (torch.nan, 1, "holds NaN")]
)
def test_a_given_scale_loses_nothing_in_silence(transform, value, scale, message):
    tensor, scales = torch.ones(2, 3, 8, device=DEVICE), torch.ones(2, 3, 1, device=DEVICE)
    quantize = transform(lambda tensor, scale: QuantizedKV.quantize(tensor, "int8", scale=scale).codes)
    assert quantize(tensor, scales).eq(1).all()
    tensor[1, 2, 3], scales[1, 2] = value, scale
    with lost(message):
        quantize(tensor, scales)


@pytest.mark.parametrize(("per", "groups"), [("token", 1), ("head", 2), ("layer", 1), ("layer", 2)])
def test_fitted_int4_never_saturates(per, groups):
    def round_trip(value):
        tensor = torch.zeros(2, 3, 2, 8)
        tensor[1, 2, 1, 5] = value
        return QuantizedKV.quantize(tensor, "int4", per=per, groups=groups).dequantize()[1, 2, 1, 5]

    assert round_trip(120_000) == 120_000
    assert round_trip(torch.inf).isnan() and round_trip(-torch.inf).isnan()
    for value in (-70_000, 1e6):
        with pytest.raises(ValueError, match="scale or shift past the range"):
            round_trip(value)


@pytest.mark.parametrize("format", FORMATS)
def test_fitted_coefficients_can_be_given_again(format):
    tensor = normal(3, 2, 8)
    tensor[0], tensor[1, 0] = 0, torch.nan
    fitted = QuantizedKV.quantize(tensor, format)
    again = QuantizedKV.quantize(tensor, format, scale=fitted.scale, shift=fitted.shift)
    torch.testing.assert_close(again.dequantize(), fitted.dequantize(), atol=0, rtol=0, equal_nan=True)


def test_xformers_words_are_viewed_in_place():
    coefficient = torch.tensor([0.5, -1.0], dtype=torch.float16).view(torch.int32).item()
    words = torch.tensor([[coefficient, 0x76543210]], dtype=torch.int32)
    int4 = QuantizedKV.from_int4_words(words)
    assert int4.dequantize().tolist() == [[code * 0.5 - 1 for code in range(8)]]
    fp8 = QuantizedKV.from_fp8_words(words[:, 1:], words[:, 0])
    words[0, 1] = 0x48C04038
    assert fp8.dequantize().tolist() == [[code * 0.5 - 1 for code in (1, 2, -2, 4)]]
    assert int4.dequantize()[0, 0] == 8 * 0.5 - 1


def test_rows_can_be_picked():
    quantized = QuantizedKV.quantize(normal(2, 5, 3, 8), "int4", per="head", groups=2)
    numbers = quantized.dequantize()
    assert torch.equal(quantized.map_rows(lambda x: x.flatten(0, 1)[3:]).dequantize(), numbers.flatten(0, 1)[3:])


def saved_and_loaded(value):
    stored = io.BytesIO()
    torch.save(value, stored)
    return torch.load(io.BytesIO(stored.getvalue()))


@pytest.mark.parametrize(
    "carry",
    [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), saved_and_loaded],
    ids=["copy", "deepcopy", "pickle", "torch.save"],
)
def test_it_survives_copying_and_saving(carry):
    tensor = normal(2, 5, 3, 8)
    words = (tensor.abs() + 1).bfloat16().view(torch.int32) & 0x3F3F3F3F  # finite as float16 and as e4m3
    originals = [
        *(QuantizedKV.quantize(tensor, format, per=per) for format in FORMATS for per in ("layer", "token")),
        QuantizedKV.quantize(tensor, "fp8_e4m3", scale=torch.tensor(0.5)).map_rows(lambda x: x.transpose(0, 2)),
        QuantizedKV.from_int4_words(words, groups=2),
        QuantizedKV.from_fp8_words(words[..., 1:], words[..., 0]),
    ]
    for original in originals:
        twin = carry(original)
        assert (twin.format, twin.codes.dtype) == (original.format, original.codes.dtype)
        assert torch.equal(twin.dequantize(), original.dequantize())


def test_it_is_saved_beside_its_own_tensors_and_names_no_private_module():
    for format in FORMATS:
        quantized = QuantizedKV.quantize(normal(2, 5, 3, 8), format)
        twin, codes, scale = saved_and_loaded([quantized, quantized.codes, quantized.scale])
        assert (twin.codes.data_ptr(), twin.scale.data_ptr()) == (codes.data_ptr(), scale.data_ptr())
        assert b"attn.core" not in pickle.dumps(quantized)


CODES, ONE = torch.zeros(1, 4, 2, 8, dtype=torch.int8), torch.ones(())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: QuantizedKV(CODES, "int3", ONE), "format .* 'int3'"),
        (lambda: QuantizedKV(CODES, "int4", ONE), "codes .* torch.uint8, not torch.int8"),
        (lambda: QuantizedKV(CODES, "int8", 0.5), "scale must be a tensor .* float"),
        (lambda: QuantizedKV(CODES, "int8", ONE.to("meta")), "scale is on meta"),
        (lambda: QuantizedKV(CODES, "int8", torch.ones(4, 1)), r"scale must broadcast .* \[4, 1\]"),
        (lambda: QuantizedKV(CODES, "int8", torch.ones(1, 3)), r"groups that divides 8"),
        (lambda: QuantizedKV(CODES, "int8", torch.ones(2)), r"scale .* \[H, 1\] by head, or \[1, groups\] by group"),
        (lambda: QuantizedKV(CODES, "int8", ONE, torch.ones(2)), r"shift of shape \[2\] is ambiguous"),
        (lambda: QuantizedKV.quantize(torch.ones(2, 8), "int8", scale=ONE, per="head"), "scale is given .*'head'"),
        (lambda: QuantizedKV.quantize(torch.ones(2, 8), "int8", scale=ONE, groups=2), "scale is given .*groups=2"),
        (lambda: QuantizedKV(CODES, "int8", ONE, torch.ones(2, 1)), "shift must have scale's shape"),
        (lambda: QuantizedKV.quantize(CODES, "int8"), "tensor must be a float"),
        (lambda: QuantizedKV.quantize(torch.ones(2, 7), "int4"), "even head dim, not 7"),
        (lambda: QuantizedKV.quantize(torch.ones(2, 8), "int8", per="page"), "per .* 'page'"),
        (lambda: QuantizedKV.quantize(torch.ones(2, 8), "int8", groups=3), "groups .* not 3"),
        (lambda: QuantizedKV.quantize(torch.ones(2, 8), "int8", groups=True), "groups .* not True"),
        (lambda: QuantizedKV.quantize(torch.ones(2, 0), "int8"), "have features"),
        (lambda: QuantizedKV.quantize(torch.ones(2, 8).to_sparse(), "int8"), "must be dense"),
        (lambda: QuantizedKV(CODES, "int8", ONE).dequantize(torch.int8), "float dtype, not torch.int8"),
        (lambda: QuantizedKV(CODES, "int8", ONE).dequantize(torch.float8_e4m3fn), "16-bit or wider"),
        (lambda: QuantizedKV.from_int4_words(CODES), "words must be a tensor of int32"),
        (lambda: QuantizedKV.from_int4_words(CODES.int(), 8), "groups .* not 8"),
        (lambda: QuantizedKV.from_fp8_words(CODES.int(), CODES.int()), "scale_shift must have shape"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def operands(keys=9):
    key, value = normal(2, 2, keys, 2, 16)
    return normal(2, 1, 4, 16), QuantizedKV.quantize(key, "int4", groups=2), QuantizedKV.quantize(value, "fp8_e4m3")


def expected(query, key, value):
    return attn.memory_efficient_attention(query, key.dequantize(query.dtype), value.dequantize(query.dtype))


def test_attention_checks_shapes_and_refuses_gradients():
    query, key, value = operands()
    with pytest.raises(ValueError, match=r"same head dim: query is \[2, 1, 4, 8\], key \[2, 9, 2, 16\]"):
        attn.memory_efficient_attention(query[..., :8], key, value)
    with pytest.raises(ValueError, match="QuantizedKV has no gradients"):
        attn.memory_efficient_attention(query.clone().requires_grad_(), key, value)
    with pytest.raises(ValueError, match="key must be a tensor, not QuantizedKV"):
        attn.attention_backward(query, query, query[:, 0, :, :1], query, key, value)
    assert attn.explain(query, key, value).backward is None


def test_autocast_casts_the_query_alone():
    query, key, value = operands()
    with torch.autocast("cpu", torch.bfloat16):
        out = attn.memory_efficient_attention(query, key, value)
    assert torch.equal(out, attn.memory_efficient_attention(query.bfloat16(), key, value))


def test_expanded_codes_keep_the_scales_of_their_heads():
    query, key, value = operands()
    key, value = (kv.map_rows(lambda x: x[:, :, :1].expand(-1, -1, 4, -1)) for kv in (key, value))
    torch.testing.assert_close(attn.memory_efficient_attention(query, key, value), expected(query, key, value))
    value = QuantizedKV(value.codes, value.format, torch.arange(1.0, 5.0).view(4, 1) / 448)
    torch.testing.assert_close(attn.memory_efficient_attention(query, key, value), expected(query, key, value))


class Attend(torch.nn.Module):
    def forward(self, query, key, value):
        return attn.memory_efficient_attention(query, key, value)


def test_compile_export_and_vmap():
    compiled = torch.compile(Attend(), backend="aot_eager", fullgraph=True, dynamic=True)
    for call in (operands(9), operands(21)):
        torch.testing.assert_close(compiled(*call), expected(*call))
    query, key, value = call
    torch.testing.assert_close(torch.export.export(Attend(), call).module()(*call), expected(*call))
    mapped = torch.vmap(lambda query: Attend()(query, key, value))(torch.stack((query, -query)))
    torch.testing.assert_close(mapped[1], expected(-query, key, value))

    def rebuilt(query, codes, scale):
        return Attend()(query, key, QuantizedKV(codes, "fp8_e4m3", scale))

    rebuilt = torch.compile(rebuilt, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(rebuilt(query, value.codes, value.scale), expected(*call))
