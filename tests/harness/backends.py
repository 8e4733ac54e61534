"""Which backends this machine runs, which cases each takes, and proof that one ran."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import attn
from attn import dispatch
from attn.ops.preparing import Prepared
from tests.emulator import emulate
from tests.harness.call import arguments
from tests.harness.case import EMULATED, GPU, TARGET, Case, make_inputs
from tests.harness.formulas import LEARNED, names_in

if EMULATED:
    emulate(EMULATED)

# A backend's last implementation is its most general.
MACHINE_REFUSALS = {
    each.backend: list(each.machine_refusals(TARGET)) for each in dispatch.built_for(TARGET) if each.fp8 is None
}
BACKENDS = ["cuda_tiled"] if EMULATED else [name for name, refusals in MACHINE_REFUSALS.items() if not refusals]
DECODER = "split_k" if "split_k" in BACKENDS else None  # Turing has none, and leaves decoding to the others


class Route(NamedTuple):
    case: Case  # without the gradients that the backend cannot take part in
    forward: str
    backward: str | None

    @property
    def op(self):
        return self.forward if self.backward is None else (self.forward, self.backward)


def interpreted(backend):
    return not GPU and not EMULATED and backend != "reference"


def route(case, backend):
    """How `backend` takes `case`, or None if it refuses. A (forward, backward) pair is taken as it is.

    A backend that lacks only the gradient of the bias or of captured tensors gives the others. One with no backward
    pass for the case borrows the reference's, which holds its LSE to account.
    """
    return _route(case, backend, torch.are_deterministic_algorithms_enabled())


@functools.cache
def _route(case, backend, deterministic):
    if isinstance(backend, tuple):
        options = [Route(case, *backend)]
    else:
        options = [Route(case, backend, backward) for backward in (backend, "reference") if case.gradients]
        learned = case.bias is not None or names_in(case.score_mod).intersection(LEARNED)
        if learned and {"query", "key", "value"}.intersection(case.gradients):
            others = tuple(name for name in case.gradients if name not in ("bias", *LEARNED))
            options.insert(1, Route(case.but(gradients=others), backend, backend))
        options.append(Route(case.but(gradients=()), backend, None))
    return next((option for option in options if refusal(option) is None), None)


def refusal(route):
    """The dispatcher's reasons. It is asked with CPU tensors, so that collecting tests launches nothing."""
    _, keywords = arguments(route.case, make_inputs(route.case, "cpu", blank=True))
    verdict = attn.explain(**keywords, op=route.op, return_lse=True, target=TARGET.arch or None)
    if keywords["query"].numel() == 0 or keywords["key"].numel() == 0:
        return None  # nothing is launched
    reasons = verdict.forward_reasons.get(route.forward, ()) + verdict.backward_reasons.get(route.backward, ())
    return "; ".join(reasons) or None


def on_backends(cases, interpret=True, but=None):
    """Gives a test `case` and `backend` for each backend that takes each case, one or a dict of them by name.

    `interpret=False` keeps cases that are too large for the Triton interpreter from it. `but` names a backend to omit.
    """
    named = cases if isinstance(cases, dict) else {"": cases}
    return pytest.mark.parametrize(
        ("case", "backend"),
        [
            pytest.param(case, backend, id=f"{backend}-{name}".rstrip("-"))
            for name, case in named.items()
            for backend in BACKENDS
            if backend != but and (interpret or not interpreted(backend)) and route(case, backend)
        ],
    )


class Launch(NamedTuple):
    backend: str
    direction: str
    implementation: str
    call: object


@contextlib.contextmanager
def watching():
    """Yields a list of the passes that run, and fills what each must write with NaN before it starts."""
    launches, run = [], Prepared.run

    def poison_and_run(prepared, call, *arguments):
        def allocate(*arguments):
            results = prepared.allocate(*arguments)
            with torch.no_grad():
                for tensor in (*results, *getattr(results, "dcaptured", ())):
                    if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                        tensor.fill_(torch.nan)
            return results

        launches.extend(Launch(each[1], each[0], each.implementation, call) for each in prepared.launches)
        return run(dataclasses.replace(prepared, allocate=allocate), call, *arguments)

    with mock.patch.object(Prepared, "run", poison_and_run):
        yield launches
