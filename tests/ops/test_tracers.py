"""What works on torch's own attention: tracers, exporters, fake tensors, and sizes or scales that are not numbers."""

import functools
import io
import warnings

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import attn
from attn import bias
from attn import memory_efficient_attention as attention
from attn.ops import passes
from tests.api.plain import DEVICES, assert_close, normal, plain_attention, qkv, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Takes(Calls):
    def forward(self, x, other):
        return self.function(x, other)


def compiled(function, **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def sdpa(x, *arguments, **options):
    return attn.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, *arguments, **options)


def merged(x):
    parts = [attn.memory_efficient_attention_partial(x, keys, keys) for keys in (x[:, :2], x[:, 2:])]
    return attn.merge_attentions([parts[0][0], parts[1][0]], [parts[0][1], parts[1][1]])[0]


PROGRAMS = {
    "plain": lambda x: attention(x, x, x),
    "scale from a size": lambda x: attention(x, x, x, scale=x.shape[1] ** -0.5),
    "window, grouped heads": lambda x: attention(
        x, x[:, 1:, :1], x[:, 1:, 1:], bias.LocalAttentionFromBottomRightMask(2, 0)
    ),
    "mask and bias": lambda x: attention(x, x, x, bias.LowerTriangularMask() + x[0, :, 0, 0], softcap=2.0),
    "lse and sinks": lambda x: attention(x, x, x, x[0, :, 0, 0] > 0, sinks=x[0, 0, :, 0], return_lse=True)[1],
    "key lengths": lambda x: attention(x, x, x, bias.SequenceMask(key_lengths=(x[:, :, 0, 0] > 0).sum(1).int())),
    "alibi": lambda x: attention(x, x, x, bias.ALiBi(x[0, 0, :, 0].detach().float())),
    "sdpa": lambda x: sdpa(x, is_causal=True),
    "merged": merged,
}
BEYOND_ONNX = {
    "forward": lambda x: attn.memory_efficient_attention_forward(x, x, x).detach() + x,
    "weights": lambda x: (
        attn.attention_weights(x, x, bias.LowerTriangularMask(), rows=slice(-2, None)).detach() + x.sum()
    ),
    "score_mod": lambda x: attention(x, x, x, score_mod=lambda score, b, h, i, j: score * 2 + j),
}


@pytest.mark.parametrize("name", PROGRAMS | BEYOND_ONNX)
def test_symbolic_trace(name):
    function, x = (PROGRAMS | BEYOND_ONNX)[name], normal(2, 7, 2, 8, grad=True)
    assert_close(with_gradients(torch.fx.symbolic_trace(Calls(function)), x), with_gradients(function, x))


@pytest.mark.parametrize("name", [*PROGRAMS, "weights"])
def test_jit_trace_serves_other_sizes_and_trains(name):
    function, file = (PROGRAMS | BEYOND_ONNX)[name], io.BytesIO()
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, dtype=torch.float64), Calls(function))
    with warnings.catch_warnings():
        warnings.simplefilter("error" if name == "plain" else "ignore", torch.jit.TracerWarning)
        torch.jit.save(torch.jit.trace(model, normal(3, 5, 2, 8)), file)
    traced, x = torch.jit.load(io.BytesIO(file.getvalue())), normal(2, 7, 2, 8, grad=True)
    tolerance = 1e-6  # in a trace, a size to a power is float32
    torch.testing.assert_close(with_gradients(traced, x), with_gradients(model, x), atol=tolerance, rtol=tolerance)


def test_jit_trace_names_a_score_mod():
    with pytest.raises(NotImplementedError, match="score_mod"):
        torch.jit.trace(BEYOND_ONNX["score_mod"], normal(1, 4, 2, 8))


def through_onnx(module, example, x, **options):
    pytest.importorskip("onnxscript")
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    program = torch.onnx.export(
        module.eval(), (example,), input_names=["x"], dynamo=True, verbose=False, optimize=False, **options
    )
    with np.errstate(all="ignore"):
        return [torch.from_numpy(each) for each in evaluator(program.model_proto).run(None, {"x": x.numpy()})]


def test_onnx_export_with_a_dynamic_length():
    module = Calls(lambda x: [attention(x, x, x, bias.LowerTriangularFromBottomRightMask(), scale=x.shape[1] ** -0.5)])
    example, x = normal(2, 6, 2, 8, dtype=torch.float32), normal(2, 9, 2, 8, dtype=torch.float32)
    dynamic = [{1: torch.export.Dim.DYNAMIC}]
    assert_close(through_onnx(module, example, x, dynamic_shapes=dynamic), module(x))


def under(mask, x):
    return attention(x, x, x, mask)


def test_what_onnx_is_given(monkeypatch):
    """Traced by `make_fx`, which is far quicker than the exporter."""
    slopes = torch.rand(3, 2)
    masks = [
        bias.BlockDiagonalMask.from_seqlens([2, 0, 7], [4, 5, 0], device="cpu") + bias.ALiBi(slopes),
        bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 3, 5], 3, [2, 3, 1], device="cpu"),
        bias.SequenceMask(cu_seqlens_q=torch.tensor([0, 3, 7]).int(), causal=True, offset=torch.tensor([1, -1])),
    ]
    programs = [(function, normal(2, 7, 2, 8)) for function in PROGRAMS.values()]
    programs += [(functools.partial(under, mask), normal(1, 9, 2, 8)) for mask in masks]
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    for function, x in programs:
        graph = make_fx(Calls(function))(-x)
        assert "attn" not in graph.code
        assert_close(graph(x), function(x))


def test_onnx_export_names_what_it_lacks(monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    with pytest.raises(NotImplementedError, match="score_mod cannot be exported to ONNX"):
        torch.export.export(Calls(BEYOND_ONNX["score_mod"]), (normal(1, 4, 2, 8),))


@pytest.mark.parametrize("name", ["FunctionMask", "TopKMask"])
def test_the_onnx_exporters_second_try_keeps_the_refusal(name):
    mask = bias.TopKMask(torch.zeros(1, 4, 1, dtype=torch.int32))
    if name == "FunctionMask":
        mask = bias.FunctionMask(lambda b, h, i, j: i >= j, 4, 4, device="cpu")
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"{name}.* cannot be exported to ONNX"):
        through_onnx(Calls(functools.partial(under, mask)), *normal(2, 1, 4, 2, 8))


def test_onnx_export_of_a_module_that_only_dynamo_can_trace():
    def function(x):
        assert torch.compiler.is_dynamo_compiling()
        return PROGRAMS["mask and bias"](x)

    example, x = normal(2, 1, 4, 2, 8, dtype=torch.float32)
    assert_close(through_onnx(Calls(function), example, x)[0], PROGRAMS["mask and bias"](x))


FROM_LENGTHS = {
    "causal": lambda lengths: bias.BlockDiagonalCausalMask.from_seqlens(lengths, device="cpu"),
    "window": lambda lengths: bias.BlockDiagonalMask.from_seqlens(lengths, lengths[::-1]).make_local_attention(9),
    "bottom right": lambda lengths: bias.BlockDiagonalMask.from_seqlens(lengths).make_causal_from_bottomright(),
    "padded": lambda lengths: bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
        [2, 10], 6, [lengths[0], 6]
    ),
    "gappy": lambda lengths: bias.BlockDiagonalGappyKeysMask.from_seqlens(lengths, [1, 0, 12], lengths),
    "paged": lambda lengths: bias.PagedBlockDiagonalPaddedKeysMask.from_seqlens(
        lengths, lengths, torch.tensor([[1, 0, 2], [2, 1, 0]], dtype=torch.int32, device="cpu"), 4
    ),
    "offset": lambda lengths: bias.SequenceMask(causal=True, offset=lengths[0], window_left=lengths[1]),
}


@pytest.mark.parametrize("name", ["causal", "padded", "paged", "offset"])
def test_a_mask_built_inside_compiled_code_serves_all_lengths(name):
    def function(x, lengths):
        return attention(x, x, x, FROM_LENGTHS[name](lengths))

    (run, counter), x = compiled(function), normal(1, 12, 2, 8)
    for lengths in ([5, 7], [3, 9], [6, 6], [2, 10]):
        assert_close(run(x, lengths), function(x, lengths))
    assert counter.frame_count == 2  # at first Dynamo takes any int for a constant


def test_long_bounds_never_recompile():
    model = torch.nn.Module()  # whose integers the compiler takes for constants
    run, counter = compiled(lambda x: attention(x, x, x, model.mask))
    x = normal(1, 40, 2, 8)
    for first in (20, 21, 39):
        starts = torch.tensor([0, first, 40]).int()
        model.mask = bias.SequenceMask(cu_seqlens_q=starts, max_seqlen_q=first, max_seqlen_k=first)
        assert_close(run(x), attention(x, x, x, model.mask))
    assert counter.frame_count == 1


@pytest.mark.parametrize("inside", [False, True], ids=["passed", "built inside"])
def test_compiled_code_can_tell_a_batch_of_decodes(inside, monkeypatch):
    bounds, run_forward = [], passes.run_forward
    monkeypatch.setattr(passes, "run_forward", lambda call: bounds.append(call.mask.max_q) or run_forward(call))
    x, starts = normal(1, 3, 2, 8), torch.arange(4).int()

    def mask_of(most):
        return bias.SequenceMask(cu_seqlens_q=starts, max_seqlen_q=most)

    run, counter = compiled(lambda x, given: attention(x, x, x, mask_of(given) if inside else given))
    for most in (1, 500, 4, 70, 1):
        assert_close(run(x, most if inside else mask_of(most)), x)
    assert bounds[::2] == [1, 4, 1]
    assert counter.frame_count == 2


def packed_by_data(x, kept):
    lengths = torch.stack([kept.sum(), (~kept).sum()]).tolist()
    return attention(x, x, x, bias.BlockDiagonalMask.from_seqlens(lengths).make_causal_from_bottomright())


BY_DATA = {
    "queries": lambda x, kept: attention(x[:, kept], x, x, bias.LowerTriangularFromBottomRightMask()),
    "keys": lambda x, kept: attention(x, x[:, kept], x[:, kept], return_lse=True),
    "both, with a bias": lambda x, kept: (lambda y: attention(y, y, y, y[0, :, 0] @ y[0, :, 1].T))(x[:, kept]),
    "batch": lambda x, kept: attention(*[x.transpose(0, 1)[kept]] * 3),
    "sdpa": lambda x, kept: sdpa(x[:, kept], is_causal=True),
    "sdpa with a mask": lambda x, kept: (lambda y: sdpa(y, y[:, None, None, :, 0, 0] > 0))(x[:, kept]),
    "sequences": lambda x, kept: attention(
        x,
        x,
        x,
        bias.SequenceMask(cu_seqlens_q=torch.cat([kept.nonzero()[:, 0], kept.new_full((1,), 6, dtype=int)]).int()),
    ),
    "lengths": packed_by_data,
}


@pytest.mark.parametrize("name", BY_DATA)
def test_sizes_that_depend_on_the_data(name):
    function, x = BY_DATA[name], normal(1, 6, 2, 8)
    program = torch.export.export(Takes(function), (x, torch.arange(6) < 4)).module()
    for kept in (torch.arange(6) % 2 == 0, torch.arange(6) < 1):
        assert_close(program(x, kept), function(x, kept))
    if name in ("sdpa", "lengths"):  # Dynamo takes other branches in these
        assert_close(compiled(function)[0](x, kept), function(x, kept))


@pytest.mark.parametrize("name", [*PROGRAMS, *FROM_LENGTHS])
def test_fake_tensors(name):
    function = PROGRAMS.get(name) or (lambda x: attention(x, x, x, FROM_LENGTHS[name]([5, 7])))
    real, (gradient,) = with_gradients(function, normal(1, 12, 2, 8, grad=True))
    with FakeTensorMode():
        fake, (fake_gradient,) = with_gradients(function, normal(1, 12, 2, 8, grad=True))
    assert (fake.shape, fake.stride(), fake_gradient.shape) == (real.shape, real.stride(), gradient.shape)


@pytest.mark.parametrize("device", DEVICES)
def test_a_scale_in_a_tensor_or_from_numpy_is_that_number(device):
    inputs = qkv(device=device)
    expected = attention(*inputs, scale=0.375)
    for scale in (torch.tensor(0.375), torch.tensor(0.375, device=device), np.float32(0.375), np.array(0.375)):
        assert torch.equal(attention(*inputs, scale=scale), expected)
    out, lse = attn.memory_efficient_attention_forward_requires_grad(*inputs, scale=torch.tensor(0.375))
    assert_close(*(attn.attention_backward(out, out, lse, *inputs, scale=each)[:3] for each in (scale, 0.375)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_learned_scale_gets_its_gradient(device):
    query, key, value = qkv(device=device, dtype=torch.float32, grad=True)
    scale = torch.nn.Parameter(torch.tensor(0.1, device=device))
    assert_close(
        with_gradients(lambda query, scale: attention(query, key, value, scale=scale), query, scale),
        with_gradients(lambda query, scale: plain_attention(query * scale * 8, key, value)[0], query, scale),
    )
    out, lse = attention(query, key, value, scale=scale, return_lse=True)
    with pytest.raises(ValueError, match="scale has requires_grad=True"):
        attn.attention_backward(out, out, lse, query, key, value, scale=scale)
    with pytest.raises(ValueError, match="scale must be one real number"):
        attention(query, key, value, scale=scale.expand(2))


def test_compiled_scales():
    def function(x, scale):
        return attention(x, x, x, scale=scale) + sdpa(x, scale=1 / np.sqrt(x.shape[-1])).transpose(1, 2)

    x = normal(1, 5, 2, 8)
    for scale in (torch.tensor(0.25), np.float32(0.25)):
        assert_close(compiled(function)[0](x, scale), function(x, 0.25))
