"""Which backends this machine runs, which cases each takes, and proof that one ran."""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import attn
from attn import dispatch
from attn.core.target import target_of
from tests.harness.call import arguments
from tests.harness.case import DEVICE, GPU, Case, make_inputs

MODULES = {backend.NAME: backend for backend in dispatch.PRIORITY}
MACHINE_REFUSALS = {name: list(module.machine_refusals(target_of(DEVICE))) for name, module in MODULES.items()}
BACKENDS = [name for name in MODULES if not MACHINE_REFUSALS[name]]


class Route(NamedTuple):
    case: Case  # without the gradients that the backend cannot take part in
    forward: str
    backward: str | None

    @property
    def op(self):
        return self.forward if self.backward is None else (self.forward, self.backward)


def interpreted(backend):
    return not GPU and backend != "reference"


def route(case, backend):
    """How `backend` takes `case`, or None if it refuses. A (forward, backward) pair is taken as it is.

    A backend that lacks only the bias's gradient gives the others. One with no backward pass for the case borrows
    the reference's, which holds its LSE to account.
    """
    return _route(case, backend, torch.are_deterministic_algorithms_enabled())


@functools.cache
def _route(case, backend, deterministic):
    if isinstance(backend, tuple):
        options = [Route(case, *backend)]
    else:
        options = [Route(case, backend, backward) for backward in (backend, "reference") if case.gradients]
        if case.bias is not None and {"query", "key", "value"}.intersection(case.gradients):
            others = tuple(name for name in case.gradients if name != "bias")
            options.insert(1, Route(case.but(gradients=others), backend, backend))
        options.append(Route(case.but(gradients=()), backend, None))
    return next((option for option in options if refusal(option) is None), None)


def refusal(route):
    """The dispatcher's reasons. It is asked with CPU tensors, so that collecting tests launches nothing."""
    _, keywords = arguments(route.case, make_inputs(route.case, "cpu", blank=True))
    verdict = attn.explain(**keywords, op=route.op, return_lse=True, target=target_of(DEVICE).arch or None)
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
    problem: object


@contextlib.contextmanager
def watching():
    """Yields a list of the passes that run, and fills what each must write with NaN before it starts."""
    launches = []

    def spy(name, direction, original):
        def poison_and_run(problem, *records):
            launches.append(Launch(name, direction, problem))
            with torch.no_grad():
                for tensor in records[-1]:
                    if tensor is not None:
                        tensor.fill_(torch.nan)
            return original(problem, *records)

        return poison_and_run

    with contextlib.ExitStack() as patches, dispatch.recording():  # which keeps replays from passing the spies by
        for name, module in MODULES.items():
            for direction in ("forward", "backward"):
                if original := getattr(module, direction, None):
                    patches.enter_context(mock.patch.object(module, direction, spy(name, direction, original)))
        yield launches
