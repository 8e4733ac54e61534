"""Large cases, hundreds of times over. A missing fence may spoil one tile in a million, which one run rarely shows."""

import functools

import pytest
import torch

import attn
from tests.harness import BACKENDS, DEVICE, GPU, check, make_inputs, run
from tests.harness.catalogue import LARGE, SMALL

pytestmark = pytest.mark.gpu

RUNS = 300
BIASED = LARGE["none_128"].but(keys=1304, bias="hqk")  # aligned and in the query's dtype, so TMA loads it
EVERYTHING = {"kv_heads": 4, "left": 300, "right": 0, "alibi": True, "softcap": 4.0, "sinks": True, "p": 0.2}
PAGED = SMALL["paged_causal"].but(queries=(1, 300, 17, 520), keys=(2100, 300, 1025, 900), heads=16, gradients=())
DECODE = LARGE["decode"].but(gradients=())
SKEWED = (9000, 5, 4100, 700)

# Each case, and the results that are summed in no fixed order.
CASES = {
    "cuda_tiled": {
        "bias_128": (BIASED, {"dquery", "dbias"}),
        "everything_128": (BIASED.but(**EVERYTHING), {"dquery", "dkey", "dvalue"}),  # heads may be summed in memory
        "causal_128": (LARGE["head_dim_128"], {"dquery"}),
        "causal_256": (LARGE["head_dim_256"], {"dquery"}),
        "packed_causal": (LARGE["packed_causal"], {"dquery"}),
        "paged": (PAGED, set()),
    },
    "triton_tiled": {name: (LARGE[name], set()) for name in ("head_dim_128", "bias", "packed_causal")},
    "rocm_qr": {name: (LARGE[name].but(gradients=()), set()) for name in ("head_dim_128", "packed_causal")},
    "split_k": {
        "dense": (DECODE, set()),
        "paged": (PAGED.but(queries=(1, 2, 1, 1), keys=SKEWED, heads=8, kv_heads=2, head_dim=128), set()),
        "paged_drafts": (PAGED.but(queries=(1, 5, 18, 1), keys=SKEWED), set()),
    },
}


def assert_repeats(attempt, first, unordered=()):
    """Counts on the device, so that runs follow each other closely. Every other one competes for memory."""
    slack = {}
    for name in unordered:
        size = first[name].abs().float()
        slack[name] = torch.finfo(first[name].dtype).eps * size + 1e-4 * size.max()  # the last bit, and cancellation
    changed = {name: [] for name in first}
    traffic, beside = torch.zeros(16 << 20, device=DEVICE), torch.cuda.Stream() if GPU else None
    for number in range(RUNS):
        if number % 2:
            with torch.cuda.StreamContext(beside):
                traffic.neg_()
        for name, result in attempt().items():
            same = (result.float() - first[name]).abs() <= slack[name] if name in slack else result == first[name]
            changed[name].append(same.all().logical_not())
    if beside is not None:
        beside.synchronize()
    runs = {name: torch.stack(flags).sum().item() for name, flags in changed.items()}
    assert not any(runs.values()), f"of {RUNS} runs, so many differ from the first: {runs}"


@pytest.mark.parametrize(("backend", "name"), [(each, name) for each in BACKENDS for name in CASES.get(each, ())])
def test_every_run_gives_the_same(backend, name):
    case, unordered = CASES[backend][name]
    inputs = make_inputs(case)
    first = check(case, backend, inputs)
    assert_repeats(functools.partial(run, case, backend, inputs), first, unordered)


@pytest.mark.hopper
@pytest.mark.parametrize("precision", ["fp8", "int8_fp8"])
def test_every_run_in_eight_bits_gives_the_same(precision):
    inputs = make_inputs(LARGE["head_dim_128"])
    call = inputs.query, inputs.key, inputs.value, attn.bias.LowerTriangularMask()

    def attempt():
        out, lse = attn.memory_efficient_attention(*call, precision=precision, op="cuda_tiled", return_lse=True)
        return {"out": out, "lse": lse}

    assert_repeats(attempt, attempt())
