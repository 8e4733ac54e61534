"""A replayed launch gets what a fresh one would. Stand-ins take the place of compiled kernels."""

import gc
import weakref

import pytest
import torch

from attn.core.mask import MaskSpec
from attn.core.memo import Memo
from attn.core.problem import Coefficients, Outputs, Problem

pytest.importorskip("triton")

from attn.backends.triton.decode import merge, pieces, replay


def flat(argument):
    if isinstance(argument, tuple):
        return [leaf for member in argument for leaf in flat(member)]
    return [argument.data_ptr() if hasattr(argument, "data_ptr") else argument]


@pytest.fixture
def launches(monkeypatch):
    log = []

    class Compiled:
        def __getitem__(self, grid):
            return lambda *arguments: log.append(("replayed", grid[0], flat(arguments)))

    def launch(kernel, programs, tiles, *arguments):
        log.append(("fresh", programs, flat(arguments)))
        return Compiled()

    workspace = torch.empty(1)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *_, **__: workspace)
    monkeypatch.setattr(pieces, "launch", launch)
    monkeypatch.setattr(merge, "launch", launch)
    monkeypatch.setattr(replay, "_recordings", Memo())
    return log


def call(shared=False, keys=400, **changes):
    key, value = torch.zeros(2, 2, keys, 1, 1, 64, dtype=torch.int8)
    scales = [Coefficients(*torch.zeros(2, 2, keys, 1, 1, 1)) for _ in range(2)]
    query, mask = torch.zeros(2, 1, 1, 4, 64).half(), MaskSpec(k_lengths=torch.zeros(2, dtype=torch.int32))
    problem = Problem(query, key, key if shared else value, mask, 0.1, sinks=torch.zeros(4))
    problem = problem._replace(key_coefficients=scales[0], value_coefficients=scales[1], **changes)
    return problem, Outputs(torch.empty_like(query), torch.empty(2, 1, 4, 1))


def test_replay_passes_the_new_addresses(launches):
    first, second = call(), call()
    pieces.compute_output(*first)
    pieces.compute_output(*second)
    replay._recordings.clear()
    pieces.compute_output(*second)
    assert [kind for kind, *_ in launches] == ["fresh", "fresh", "replayed", "replayed", "fresh", "fresh"]
    assert [launch[1:] for launch in launches[2:4]] == [launch[1:] for launch in launches[4:]]
    assert launches[0][1:] != launches[4][1:]


@pytest.mark.parametrize(
    "changes",
    [{"shared": True}, {"keys": 401}, {"scale": 0.2}, {"softcap": 1.0}, {"spare_sms": 1}, {"batch_invariant": True}],
)
def test_another_call_is_not_replayed(launches, changes):
    pieces.compute_output(*call())
    pieces.compute_output(*call(**changes))
    assert {kind for kind, *_ in launches} == {"fresh"}


def test_a_recording_keeps_no_tensor_alive(launches):
    problem, outputs = call()
    query = weakref.ref(problem.query)
    pieces.compute_output(problem, outputs)
    del problem
    gc.collect()
    assert replay._recordings
    assert query() is None
