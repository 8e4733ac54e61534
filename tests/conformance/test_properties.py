"""Every backend on random cases. `pytest --campaign=5000 tests/conformance/test_properties.py` searches harder."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import BACKENDS, GPU, check, on_backends, route
from tests.harness.backends import DECODER, interpreted
from tests.harness.catalogue import SMALL
from tests.harness.checker import poison_freed_memory
from tests.harness.recipes import by, check_recipe
from tests.harness.strategies import as_decode, cases, resized, served, storages

CAMPAIGN = not settings.default.derandomize
SIZES = 12 if GPU and CAMPAIGN else 1  # for each kind of call, whose compiling takes far longer than its checks
FAMILIES = ("none", "two_sided_window", "packed_bottom_right_window", "paged_causal", "decode_grouped_causal")


def longest(backend):
    return 70 if interpreted(backend) else 600 if GPU else 150


@on_backends({name: SMALL[name] for name in FAMILIES})
def test_any_lengths(case, backend):
    @settings(max_examples=settings.default.max_examples // (40 if interpreted(backend) else 5) + 1)
    @given(resized(case, longest(backend)))
    def holds(example):
        if route(example, backend):  # a decoding kernel may leave long queries to others
            check(example, backend)

    holds()


# On a GPU nearly every example compiles new kernels, which only a campaign has time for.
@pytest.mark.parametrize("backend", BACKENDS if CAMPAIGN or not GPU else ["reference"])
def test_any_case(backend):
    dtypes = (torch.bfloat16, torch.float16, torch.float32, *([torch.float64] if backend == "reference" else []))

    @functools.cache  # Hypothesis often draws a size again
    def check_once(example):
        if route(example, backend):
            check(example, backend)

    @settings(max_examples=settings.default.max_examples // (8 if interpreted(backend) else 1) + 1)
    @given(cases(longest(backend), dtypes), st.data())
    def holds(kind, data):
        for example in (kind, *(data.draw(resized(kind, longest(backend))) for _ in range(SIZES - 1))):
            check_once(example)

    holds()


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_any_decode(name):
    @settings(max_examples=settings.default.max_examples // 5 + 1)
    @given(as_decode(SMALL[name], 5000))
    def holds(example):
        if DECODER or route(example, "cuda_tiled"):  # which on Turing refuses bfloat16
            check(example, DECODER or "cuda_tiled")

    holds()


@pytest.mark.skipif("split_k" not in BACKENDS, reason="needs Triton")
def test_any_quantized_decode():
    @functools.cache
    def check_once(example, key, value):
        poison_freed_memory()
        check_recipe(example, by(*key), by(*value), "split_k")

    @settings(max_examples=settings.default.max_examples // 20 + 1)
    @given(served(), storages(), storages(), st.data())
    def holds(kind, key, value, data):
        for _ in range(SIZES):
            check_once(data.draw(as_decode(kind, 3000 if GPU else 40)), key, value)

    holds()
