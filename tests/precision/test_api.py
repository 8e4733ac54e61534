"""How `precision=` and `QuantizedOperands` meet the rest of the public interface."""

import copy
import weakref

import pytest
import torch

import attn
from attn import QuantizedKV, QuantizedOperands
from attn.bias import ALiBi, BlockDiagonalCausalMask, BlockDiagonalGappyKeysMask, LowerTriangularFromBottomRightMask
from attn.bias import PagedBlockDiagonalPaddedKeysMask as Paged

CAUSAL = LowerTriangularFromBottomRightMask()
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])


def operands(head_dim=128, rows=160, device="cpu", dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(rows)
    return [torch.randn(1, rows, heads, head_dim, generator=generator).to(device, dtype) for heads in (4, 2, 2)]


@pytest.mark.parametrize(
    ("target", "chosen"),
    [("sm_90", "cuda_tiled"), ("cpu", "reference"), *((name, None) for name in ("sm_80", "sm_100", "gfx942", "mps"))],
)
@pytest.mark.parametrize("queries", [1, 160])
def test_only_hopper_and_the_cpu_take_it_unasked(target, chosen, queries):
    query, key, value = operands()
    explanation = attn.explain(query[:, :queries], key, value, precision="fp8", target=target)
    assert (explanation.forward, explanation.backward) == (chosen, None)


def test_the_emulation_runs_on_a_gpu_only_when_named():
    assert attn.explain(*operands(), precision="fp8", target="sm_80", op="reference").forward == "reference"
    assert attn.explain(*operands(dtype=torch.float32), precision="fp8", target="sm_90").forward is None
    with pytest.raises(ValueError, match="has no kernel for precision='fp8'"):
        attn.memory_efficient_attention(*operands(), precision="fp8", op="triton_tiled")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"attn_bias": torch.zeros(160, 160)}, "a tensor bias"),
        ({"attn_bias": torch.ones(160, 160, dtype=torch.bool)}, "a tensor bias"),
        ({"attn_bias": ALiBi(torch.ones(4))}, "ALiBi"),
        ({"p": 0.1}, "dropout"),
        ({"attn_bias": BlockDiagonalGappyKeysMask.from_seqlens([60, 100], [0, 5, 160], [20, 30])}, "share keys"),
        ({"attn_bias": Paged.from_seqlens([160], [20], torch.tensor([[0, 1]], dtype=torch.int32), 16)}, "paged"),
        ({"key": QuantizedKV.quantize(operands()[1], "int8")}, "a QuantizedKV"),
        ({"value": operands(96)[2]}, "not 96"),
    ],
)
def test_what_it_cannot_do_is_refused(options, reason):
    keywords = dict(zip(("query", "key", "value"), operands(), strict=True)) | options
    with pytest.raises(NotImplementedError, match=reason):
        attn.memory_efficient_attention(**keywords, precision="fp8")


@pytest.mark.parametrize("call", [attn.memory_efficient_attention, QuantizedOperands.quantize])
def test_bad_names_and_gradients_are_refused(call):
    query, key, value = operands()
    for precision in ("FP8", torch.float8_e4m3fn, ["fp8"]):
        with pytest.raises(ValueError, match="precision must be one of"):
            call(query, key, value, precision=precision)
    with pytest.raises(ValueError, match="has no gradients"):
        call(query, key.requires_grad_(), value, precision="fp8")
    with torch.no_grad():
        call(query, key, value, precision="fp8")


@each_device
def test_every_way_in_gives_the_same_bits(device):
    inputs = *operands(device=device), CAUSAL
    expected = attn.memory_efficient_attention(*inputs, precision="fp8")
    assert not torch.equal(attn.memory_efficient_attention(*inputs), expected)
    assert not torch.equal(attn.memory_efficient_attention(*inputs, precision="int8_fp8"), expected)

    def attend(query, key, value, mask=CAUSAL):
        return attn.memory_efficient_attention(query, key, value, mask, precision="fp8")

    results = [
        attend(*inputs),
        attn.memory_efficient_attention(*inputs, precision="fp8", out=torch.empty_like(expected)),
        attn.memory_efficient_attention_forward(*inputs, precision="fp8"),
        attn.memory_efficient_attention_partial(*inputs, precision="fp8")[0],
        torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)(*inputs),
        torch.vmap(attend)(*(tensor[None] for tensor in inputs[:3]))[0],
    ]
    assert [torch.equal(result, expected) for result in results] == [True] * len(results)


@each_device
@pytest.mark.parametrize("precision", ["fp8", "int8_fp8"])
@pytest.mark.parametrize("packed", [False, True])
def test_operands_give_what_the_call_gives(device, precision, packed):
    inputs = (
        *operands(device=device),
        BlockDiagonalCausalMask.from_seqlens([130, 30], device=device) if packed else None,
    )
    quantized = QuantizedOperands.quantize(*inputs, precision=precision)
    for options in ({}, {"scale": 0.2}):
        expected = attn.memory_efficient_attention(*inputs, precision=precision, return_lse=True, **options)
        torch.testing.assert_close(quantized.attend(return_lse=True, **options), expected, rtol=0, atol=0)
    out = torch.empty_like(expected[0])
    assert quantized.attend(scale=0.2, out=out) is out
    assert torch.equal(out, expected[0])


@each_device
@pytest.mark.parametrize("expanded", [False, True])
def test_keys_and_values_serve_another_query(device, expanded):
    query, key, value = operands(device=device)
    other = operands(rows=33, device=device)[0]
    if expanded:
        query, other = query.unflatten(2, (2, 2)), other.unflatten(2, (2, 2))
        key, value = (tensor[:, :, :, None].expand_as(query) for tensor in (key, value))
    quantized = QuantizedOperands.quantize(query, key, value, CAUSAL, precision="fp8")
    for result, own in ((quantized.with_query(other).attend(), other), (quantized.attend(), query)):
        assert torch.equal(result, attn.memory_efficient_attention(own, key, value, CAUSAL, precision="fp8"))
    with pytest.raises(ValueError, match="same head dim"):
        quantized.with_query(other[..., :64])


@each_device
@pytest.mark.parametrize("garbage", [torch.nan, 1e30])
@pytest.mark.parametrize("position", [None, 190])
def test_keys_that_no_query_sees_change_nothing(device, garbage, position):
    query, key, value = operands(rows=300, device=device)
    offset = None if position is None else torch.tensor(position, device=device)
    mask = attn.bias.SequenceMask(causal=True, window_left=70, offset=offset)
    query, first = query[:, :20], position or 280
    expected = attn.memory_efficient_attention(query, key, value, mask, precision="int8_fp8")
    plain = attn.memory_efficient_attention(query, key, value, mask).float()
    assert (expected - plain).norm() < 0.06 * plain.norm()
    for tensor in (key, value):
        tensor[:, : first - 70] = tensor[:, first + 20 :] = garbage
    assert torch.equal(attn.memory_efficient_attention(query, key, value, mask, precision="int8_fp8"), expected)
    assert torch.equal(QuantizedOperands.quantize(query, key, value, mask, precision="int8_fp8").attend(), expected)


def test_a_longer_query_is_refused_only_if_it_may_see_keys_that_were_left_out():
    query, key, value = operands()

    def quantized(**band):
        return QuantizedOperands.quantize(query[:, :20], key, value, attn.bias.SequenceMask(**band), precision="fp8")

    for band in ({"window_left": 9}, {"causal": True, "offset": 0}):
        with pytest.raises(ValueError, match="give `quantize` the longest query"):
            quantized(**band).with_query(query[:, :5]).with_query(query[:, :20]).with_query(query)
    for band in ({"causal": True}, {"window_left": 1000}):
        expected = attn.memory_efficient_attention(query, key, value, attn.bias.SequenceMask(**band), precision="fp8")
        assert torch.equal(quantized(**band).with_query(query).attend(), expected)


@each_device
@pytest.mark.parametrize("precision", ["fp8", "int8_fp8"])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_operands_can_be_copied(device, precision, duplicate):
    inputs = *operands(device=device), BlockDiagonalCausalMask.from_seqlens([130, 30], device=device)
    quantized = QuantizedOperands.quantize(*inputs, precision=precision)
    twin = duplicate(quantized)
    assert torch.equal(twin.attend(), quantized.attend())
    assert torch.equal(twin.with_query(-inputs[0]).attend(), quantized.with_query(-inputs[0]).attend())


def test_operands_keep_the_dtype_that_autocast_gave_them():
    inputs = operands(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        expected = attn.memory_efficient_attention(*inputs, precision="fp8")
        quantized = QuantizedOperands.quantize(*inputs, precision="fp8").with_query(inputs[0])
    assert torch.equal(quantized.attend(), expected)
    with torch.autocast("cpu", torch.float16), pytest.raises(ValueError, match=r"quantized from torch\.bfloat16"):
        quantized.with_query(inputs[0])


def test_operands_take_half_the_memory_and_let_their_sources_go():
    inputs = operands(rows=2048)
    quantized = QuantizedOperands.quantize(*inputs, precision="fp8")
    assert quantized.nbytes < 0.53 * sum(tensor.nbytes for tensor in inputs)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in inputs]
    del inputs
    assert [storage() for storage in storages] == [None] * 3


def test_empty_and_meta_tensors():
    assert attn.memory_efficient_attention(*operands(rows=0), precision="fp8").shape == (1, 0, 4, 128)
    with pytest.raises(ValueError, match="nothing to quantize"):
        QuantizedOperands.quantize(*operands(rows=0), precision="fp8")
    with pytest.raises(NotImplementedError, match="plain tensors"):
        QuantizedOperands.quantize(*operands(device="meta"), precision="fp8")


@pytest.mark.hopper
def test_a_graph_follows_new_values_and_lengths():
    inputs = operands(device="cuda")
    starts = torch.tensor([0, 130, 160], dtype=torch.int32, device="cuda")
    mask = attn.bias.SequenceMask(cu_seqlens_q=starts, causal=True)
    attn.memory_efficient_attention(*inputs, mask, precision="fp8")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attn.memory_efficient_attention(*inputs, mask, precision="fp8")
    starts[1], inputs[2][:, :9] = 17, 40
    graph.replay()
    assert torch.equal(out, attn.memory_efficient_attention(*inputs, mask, precision="fp8"))
