"""Every backend on random cases. `pytest --campaign=5000 tests/conformance/test_properties.py` searches harder."""

import pytest
import torch
from hypothesis import given, settings

from tests.harness import BACKENDS, GPU, check, on_backends, route
from tests.harness.backends import interpreted
from tests.harness.catalogue import SMALL
from tests.harness.checker import poison_freed_memory
from tests.harness.strategies import as_decode, cases, resized

CAMPAIGN = not settings.default.derandomize
FAMILIES = ("none", "two_sided_window", "packed_bottom_right_window", "paged_causal", "decode_grouped_causal")


def longest(backend):
    return 70 if interpreted(backend) else 600 if GPU else 150


@on_backends({name: SMALL[name] for name in FAMILIES})
def test_any_lengths(case, backend):
    @settings(max_examples=settings.default.max_examples // (40 if interpreted(backend) else 5) + 1)
    @given(resized(case, longest(backend)))
    def holds(example):
        if route(example, backend):  # a decoding kernel may leave long queries to others
            poison_freed_memory()
            check(example, backend)

    holds()


# On a GPU nearly every example compiles new kernels, which only a campaign has time for.
@pytest.mark.parametrize("backend", BACKENDS if CAMPAIGN or not GPU else ["reference"])
def test_any_case(backend):
    dtypes = (torch.bfloat16, torch.float16, torch.float32, *([torch.float64] if backend == "reference" else []))

    @settings(max_examples=settings.default.max_examples // (8 if interpreted(backend) else 1) + 1)
    @given(cases(longest(backend), dtypes))
    def holds(example):
        if route(example, backend):
            poison_freed_memory()
            check(example, backend)

    holds()


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_any_decode(name):
    @settings(max_examples=settings.default.max_examples // 5 + 1)
    @given(as_decode(SMALL[name], 5000))
    def holds(example):
        poison_freed_memory()
        check(example, "split_k")

    holds()
