"""Runs a case on a backend, and judges the results."""

import torch

import attn
from tests.harness.backends import Route, refusal, route, watching
from tests.harness.call import arguments, in_layout, restrided
from tests.harness.case import make_inputs
from tests.harness.tolerance import assert_accurate

SMALL_REQUEST = 1 << 20  # the most bytes that the allocator serves from its pool of small blocks


class Results(dict):
    """Maps "out", "lse" and the gradients ("dquery" and so on) to tensors in the layout of `Inputs`."""

    dropout_seed = 0  # any serves a call that draws none


def check(case, backend, inputs=None):
    """Holds the output, the LSE and every gradient to the tolerance rule, and returns them."""
    inputs = inputs or make_inputs(case)
    poison_freed_memory()
    results = run(case, backend, inputs)
    assert_accurate(results, route(case, backend).case, inputs, results.dropout_seed, label=backend)
    return results


def poison_freed_memory():
    """Fills with NaN what the GPU's allocator will hand out next, scratch space included."""
    if not torch.cuda.is_initialized():
        return
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        if segment["stream"] == torch.cuda.current_stream().cuda_stream and not any(segment["segment_pool_id"]):
            for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
                piece = SMALL_REQUEST if segment["segment_type"] == "small" else size
                sizes += [min(piece, size - start) for start in range(0, size, piece)]
    held = [torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda") for size in sorted(sizes, reverse=True)]
    held.clear()


def run(case, backend, inputs=None, attend=attn.memory_efficient_attention):
    """Both passes on `backend`, a name or a (forward, backward) pair, with proof that it ran."""
    taken = route(case, backend)
    assert taken, f"{case}: {refusal(Route(case, *backend if isinstance(backend, tuple) else (backend, None)))}"
    inputs = inputs or make_inputs(case)
    leaves, keywords = arguments(taken.case, inputs)

    verdict = attn.explain(**keywords, op=taken.op, return_lse=True)
    torch.manual_seed(case.seed)
    with watching() as launches:
        out, lse = attend(**keywords, op=taken.op, return_lse=True)
        assert out.shape == (*keywords["query"].shape[:-1], inputs.value.shape[-1])
        assert out.dtype == (case.output_dtype or case.dtype)
        assert lse.dtype == torch.promote_types(case.dtype, torch.float32)
        results = Results(out=out.detach().view(inputs.dout.shape), lse=lse.detach().flatten(1, -2))
        if leaves:
            upstream = {out: in_layout(case, restrided(inputs.dout.to(out.dtype), case.strides))}
            if inputs.dlse is not None:
                upstream[lse] = inputs.dlse.view(lse.shape)
            torch.autograd.backward(list(upstream), list(upstream.values()))
            results |= {f"d{name}": leaf.grad for name, leaf in leaves.items()}

    if inputs.query.numel() and inputs.key.numel():
        expected = {(taken.forward, "forward"), *([(taken.backward, "backward")] if leaves else [])}
        ran = {launch[:2] for launch in launches}
        assert ran == expected, f"{case}: expected {sorted(expected)}, but {sorted(ran)} ran"
        foretold = {verdict.forward_implementation, *([verdict.backward_implementation] if leaves else [])}
        assert {launch.implementation for launch in launches} == foretold, f"{case}: explain says {foretold}"
        if case.p > 0:
            results.dropout_seed = launches[0].call.seed.item()
    return results
