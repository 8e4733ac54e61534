"""Streams, threads, devices and CUDA graphs, on every backend."""

import concurrent.futures
import dataclasses

import pytest
import torch

import attn
from tests.harness import BACKENDS, arguments, assert_accurate, make_inputs, on_backends, route, run
from tests.harness.catalogue import CACHED, CAUSAL, LARGE, PACKED, PAGED

pytestmark = pytest.mark.gpu

DECODE = LARGE["decode"].but(gradients=())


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


def tensors_of(inputs):
    return {name: tensor for name, tensor in vars(inputs).items() if isinstance(tensor, torch.Tensor)}


def copied(inputs, device="cuda"):
    return dataclasses.replace(inputs, **{name: x.to(device, copy=True) for name, x in tensors_of(inputs).items()})


def overwrite(inputs, case):
    for name, tensor in tensors_of(make_inputs(case)).items():
        getattr(inputs, name).copy_(tensor)


@on_backends({"training": LARGE["causal"].but(batch=1, heads=4), "decode": DECODE})
def test_two_streams_at_once(case, backend):
    sources = [make_inputs(case.but(seed=seed)) for seed in range(2)]
    run(case, backend, sources[0])  # compiles
    torch.cuda.synchronize()
    results = []
    for inputs in sources:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # a kernel on another stream would run before its inputs exist
            results.append(run(case, backend, copied(inputs)))
    torch.cuda.synchronize()
    for answer, inputs in zip(results, sources, strict=True):
        assert_accurate(answer, route(case, backend).case, inputs, label=backend)


@on_backends({"prefill": PACKED.but(gradients=()), "decode": DECODE})
def test_the_same_addresses_again_with_other_contents_and_on_another_stream(case, backend):
    """Nothing watches these calls, so they take the shortest way that there is."""
    inputs = make_inputs(case)
    keywords = arguments(case, inputs)[1] | {"op": backend, "out": torch.empty_like(inputs.dout)}
    streams = [torch.cuda.current_stream()] * 3 + [torch.cuda.Stream()]
    for seed, stream in enumerate(streams):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            fresh = make_inputs(case.but(seed=seed))
            torch.cuda._sleep(20_000_000)
            for name in ("query", "key", "value"):
                getattr(inputs, name).copy_(getattr(fresh, name))
            out, _ = attn.memory_efficient_attention(**keywords, return_lse=True)
            assert_accurate({"out": out}, case, fresh, label=backend)


def on_a_new_thread(function, *args, **keywords):
    """Twice on this one first, which loads the kernels and leaves the allocator all the memory that they need."""
    for _ in range(2):
        function(*args, **keywords)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **keywords).result()


@on_backends({"training": CAUSAL, "decode": DECODE})
def test_a_warm_kernel_as_a_new_threads_first_cuda_call(case, backend):
    taken, inputs = route(case, backend), make_inputs(case)
    keywords = arguments(case.but(gradients=()), inputs)[1] | {"op": taken.op}
    del keywords["output_dtype"], keywords["sinks"]
    out, lse = on_a_new_thread(attn.memory_efficient_attention, **keywords, return_lse=True)
    results = {"out": out, "lse": lse}
    if taken.backward:
        gradients = on_a_new_thread(attn.memory_efficient_attention_backward, inputs.dout, out, lse, **keywords)
        results |= dict(zip(("dquery", "dkey", "dvalue"), gradients, strict=True))
    assert_accurate(results, taken.case, inputs, label=backend)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@on_backends(PACKED)
def test_inputs_on_another_gpu(case, backend):
    def with_a_mask_built_with_no_device(attn_bias, **keywords):
        mask = attn.bias.BlockDiagonalMask.from_seqlens(case.q_lengths, case.k_lengths)
        return attn.memory_efficient_attention(**keywords, attn_bias=mask)

    inputs = make_inputs(case)
    run(case, backend, inputs)  # whatever this leaves in a cache belongs to the first GPU
    inputs = copied(inputs, "cuda:1")
    results = run(case, backend, inputs, with_a_mask_built_with_no_device)
    assert torch.cuda.current_device() == 0
    assert_accurate(results, route(case, backend).case, inputs, label=backend)


@on_backends({"padded": CACHED.but(right=0, gradients=()), "paged": PAGED.but(gradients=())}, but="reference")
def test_a_captured_decode_step_reads_new_lengths(case, backend):
    inputs = make_inputs(case)
    _, keywords = arguments(case, inputs)
    graph, (out, lse) = captured(lambda: attn.memory_efficient_attention(**keywords, op=backend, return_lse=True))
    for seed, lengths in enumerate([(1, 70, 18), (33, 64, 71)]):
        later = case.but(keys=lengths, seed=seed)
        overwrite(inputs, later)
        keywords["attn_bias"].k_seqinfo.seqlen.copy_(torch.tensor(lengths))
        graph.replay()
        assert_accurate({"out": out, "lse": lse}, later, inputs, label=backend)


@pytest.mark.parametrize(
    ("case", "backend"),
    [
        pytest.param(case, backend, id=backend)
        for backend in BACKENDS
        for case in [CAUSAL if backend == "reference" else PACKED]  # the reference reads tables on the host
        if route(case, (backend, backend))
    ],
)
def test_a_captured_training_step_reads_new_inputs(case, backend):
    inputs = make_inputs(case)
    mask = arguments(case, inputs)[1]["attn_bias"]

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in (inputs.query, inputs.key, inputs.value)]
        out, lse = attn.memory_efficient_attention(*leaves, mask, op=backend, return_lse=True)
        return out.detach(), lse.detach(), *torch.autograd.grad(out, leaves, inputs.dout)

    graph, results = captured(step)
    overwrite(inputs, case.but(seed=1))
    graph.replay()
    names = "out", "lse", "dquery", "dkey", "dvalue"
    assert_accurate(dict(zip(names, results, strict=True)), case, inputs, label=backend)
