"""Every backend on every named case that it takes."""

import itertools

import pytest

from tests.harness import BACKENDS, GPU, check, on_backends, route
from tests.harness.backends import MACHINE_REFUSALS, Route, refusal
from tests.harness.catalogue import LARGE, SMALL


@on_backends(SMALL)
def test_small(case, backend):
    check(case, backend)


@pytest.mark.gpu
@on_backends(LARGE if GPU else LARGE["causal"], interpret=False)
def test_large(case, backend):
    check(case, backend)


@pytest.mark.parametrize("backend", MACHINE_REFUSALS)
def test_backend_takes_its_share(backend):
    """A refused case yields no test, so a backend that refused them all would pass unseen."""
    if MACHINE_REFUSALS[backend]:
        pytest.skip(f"{backend}: {'; '.join(map(str, MACHINE_REFUSALS[backend]))}")
    refused = {name: case for name, case in SMALL.items() if not route(case, backend)}
    reasons = "\n".join(f"{name}: {refusal(Route(case, backend, None))}" for name, case in refused.items())
    allowed = {"reference": 0, "triton_tiled": 1}.get(backend, len(SMALL) - 5)  # Triton leaves float64
    assert len(refused) <= allowed, reasons


@pytest.mark.parametrize("backend", [name for name in ("reference", "triton_tiled") if name in BACKENDS])
def test_general_backend_runs_its_own_backward(backend):
    routes = [route(case, backend) for case in SMALL.values() if case.gradients]
    assert {taken.backward for taken in routes if taken} == {backend}


@pytest.mark.parametrize(
    ("name", "pair"),
    [
        pytest.param(name, pair, id=f"{pair[0]}-then-{pair[1]}-{name}")
        for name in ("dropout", "everything_packed", *(["packed_causal"] if GPU else []))
        for pair in itertools.permutations(BACKENDS, 2)
        if route(SMALL[name], pair)
    ],
)
def test_any_forward_pairs_with_any_backward(name, pair):
    check((LARGE if GPU else SMALL)[name], pair)
