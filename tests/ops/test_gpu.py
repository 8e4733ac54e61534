"""Streams, threads, devices and CUDA graphs, on whichever backends dispatch chooses."""

import concurrent.futures
import functools

import pytest
import torch

import attn
from attn import memory_efficient_attention as attention
from tests.api.plain import assert_close, normal, plain_attention, qkv, with_gradients

pytestmark = pytest.mark.gpu

causal = functools.partial(attention, attn_bias=attn.bias.LowerTriangularMask())


def captured(function):
    """Warms up on a side stream, as capture demands, and returns the graph and its results."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


def fresh_leaves(tensors):
    return [tensor.detach().clone().requires_grad_() for tensor in tensors]


def test_two_streams_at_once():
    sources = [qkv(2, 1024, 2, 64, device="cuda") for _ in range(2)]
    expected = [with_gradients(causal, *fresh_leaves(tensors)) for tensors in sources]
    torch.cuda.synchronize()
    results = []
    for tensors in sources:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # a kernel on another stream would run before its inputs exist
            results.append(with_gradients(causal, *fresh_leaves(tensors)))
    torch.cuda.synchronize()
    assert_close(results, expected)


def test_a_warm_kernel_as_a_new_threads_first_cuda_call():
    inputs = qkv(device="cuda")
    expected = causal(*inputs)
    out = torch.empty_like(expected)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(causal, *inputs, out=out).result()
    assert torch.equal(out, expected)


def test_inputs_on_another_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    function = functools.partial(attention, attn_bias=attn.bias.BlockDiagonalMask.from_seqlens([6, 10]))
    inputs = qkv(1, 16, 2, 64, device="cuda:0", grad=True)
    out, gradients = with_gradients(function, *(tensor.to("cuda:1") for tensor in inputs))
    assert torch.cuda.current_device() == 0
    assert_close((out.to(0), [gradient.to(0) for gradient in gradients]), with_gradients(function, *inputs))


def test_a_captured_decode_step_reads_new_lengths():
    mask = attn.bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 1], 256, [5, 9], device="cuda")
    query, (key, value, _) = normal(1, 2, 2, 64, device="cuda"), qkv(1, 512, 2, 64, device="cuda")
    graph, out = captured(lambda: attention(query, key, value, mask))
    for lengths in ([200, 1], [3, 256]):
        mask.k_seqinfo.seqlen.copy_(torch.tensor(lengths))
        graph.replay()
        for row, length in enumerate(lengths):
            keys = slice(256 * row, 256 * row + length)
            expected, _ = plain_attention(query[:, [row]].double(), key[:, keys].double(), value[:, keys].double())
            assert_close(out[:, [row]], expected)


def test_a_captured_training_step_reads_new_inputs():
    inputs = qkv(device="cuda")
    graph, results = captured(lambda: with_gradients(causal, *fresh_leaves(inputs)))
    for tensor in inputs:
        tensor.normal_()
    graph.replay()
    assert_close(results, with_gradients(causal, *fresh_leaves(inputs)))
