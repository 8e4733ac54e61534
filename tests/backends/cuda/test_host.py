"""The host's side, as far as it goes without a GPU."""

import struct

import pytest
import torch
from attn.core.memo import Memo

import attn
from attn.backends import cuda as cuda_tiled
from attn.backends.cuda import backward as backward_pass
from attn.backends.cuda import launch as launching
from attn.backends.cuda import params as records
from attn.backends.cuda import timeline
from attn.backends.cuda.variants import Bias
from attn.core.dropout import Dropout
from attn.core.mask import MaskSpec
from attn.core.problem import Gradients, OutputGradients, Outputs, Problem
from attn.core.target import Target
from attn.jit import driver
from attn.jit import nvrtc as installation

QUERY = torch.zeros(2, 24, 1, 4, 64, dtype=torch.bfloat16)
PROBLEM = Problem(QUERY, QUERY, QUERY, MaskSpec(), 0.125)


@pytest.mark.parametrize("value", [1, 2, 3, 7, 12, 16, 28, 1000, 70000, 2**31 - 1])
def test_a_divisor_divides(value):
    _, magic, shift = struct.unpack("3I", records.divisor(value))
    for n in (0, 1, value - 1, value, 5 * value % 2**31, 123456789, 2**31 - 1):
        assert ((n * magic >> 32) + n) % 2**32 >> shift == n // value


@pytest.mark.parametrize(
    ("bias", "kind"),
    [
        (QUERY.new_zeros(1, 1, 4, 24, 24), Bias.TILED_BIAS),
        (QUERY.new_zeros(2, 1, 1, 1, 24), Bias.TILED_BIAS),
        (QUERY.new_zeros(1, 1, 4, 24, 25)[..., :24], Bias.GATHERED_BIAS),
        (QUERY.new_zeros(1, 1, 4, 24, 32)[..., 1:25], Bias.GATHERED_BIAS),
        (QUERY.new_zeros(1, 1, 4, 24, 1), Bias.GATHERED_BIAS),
        (torch.zeros(1, 1, 4, 24, 24), Bias.GATHERED_BIAS),
    ],
)
def test_tma_gets_only_a_bias_that_it_can_read(bias, kind):
    assert records.features_of(PROBLEM._replace(mask=MaskSpec(bias=bias))).bias is kind


def test_any_change_to_a_call_changes_its_signature():
    seed, table = torch.zeros(1, dtype=torch.int64), torch.zeros(2, dtype=torch.int32)
    changes = [
        {},
        {"query": QUERY.clone()},
        {"key": QUERY[:, :8]},
        {"value": QUERY.view(torch.float16)},
        {"value": QUERY.as_strided(QUERY.shape, (0, 256, 0, 64, 1))},
        {"scale": 0.5},
        {"softcap": 30.0},
        {"sinks": table},
        {"spare_sms": 8},
        {"spare_queries": 16},
        {"dropout": Dropout(0.1, seed)},
        {"dropout": Dropout(0.2, seed)},
        *({"mask": MaskSpec(**{name: 5})} for name in ("left", "right", "offset")),
        *({"mask": MaskSpec(**{name: table})} for name in ("k_starts", "k_ends", "k_lengths", "offsets")),
    ]
    assert len({launching.signature(PROBLEM._replace(**change)) for change in changes}) == len(changes)


def test_spans_survive_the_clock_wrapping():
    def mark(clock, activity):
        return (clock << 3 | timeline.ACTIVITIES.index(activity)) % 2**32 - 2**32 * (clock >> 28 & 1)

    first = [mark(2**29 - 10, "multiply"), mark(2**29 + 20, "softmax"), mark(2**29 + 50, "wait"), 0]
    second = [mark(2**29 + 5, "load"), mark(2**29 + 6, "wait"), 0, 0]
    assert timeline.spans_of([first, [0] * 4, second]) == [
        (0, "multiply", 0, 30),
        (0, "softmax", 30, 60),
        (2, "load", 15, 16),
    ]


@pytest.mark.parametrize(
    ("shape", "options", "forward", "backward"),
    [
        ((2, 4096, 8, 128), {}, "cuda_tiled", "cuda_tiled"),
        ((2, 4096, 8, 72), {"p": 0.1, "softcap": 30.0}, "cuda_tiled", "cuda_tiled"),
        ((2, 4096, 8, 512), {}, "cuda_tiled", "triton_tiled"),
        ((2, 4096, 8, 100), {}, "triton_tiled", "triton_tiled"),
        (
            (1, 64, 1, 64),
            {"attn_bias": torch.empty(64, 64, device="meta", requires_grad=True)},
            "cuda_tiled",
            "triton_tiled",
        ),
    ],
)
def test_dispatch_on_hopper(shape, options, forward, backward):
    tensor = torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)
    explanation = attn.explain(tensor, tensor, tensor, target="sm_90", **options)
    assert (explanation.forward, explanation.backward) == (forward, backward)


def test_deterministic_mode_takes_another_backward():
    tensor = torch.empty(2, 4096, 8, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        explanation = attn.explain(tensor, tensor, tensor, target="sm_90")
    finally:
        torch.use_deterministic_algorithms(False)
    assert (explanation.forward, explanation.backward) == ("cuda_tiled", "triton_tiled")


@pytest.mark.parametrize("error", [ImportError("no cupy"), RuntimeError("libnvrtc.so.12: cannot open")])
def test_a_missing_compiler_is_a_refusal_with_a_mend(monkeypatch, error):
    def fail():
        raise error

    monkeypatch.setattr(installation, "nvrtc_version", fail)
    monkeypatch.setattr(cuda_tiled, "_compiler_refusals", cuda_tiled._compiler_refusals.__wrapped__)
    (refusal,) = cuda_tiled.machine_refusals(Target("cuda", "sm_90"))
    assert "pip install cupy-cuda" in refusal.mend


def test_a_backward_pass_that_does_more_than_launch_offers_no_replay(monkeypatch):
    monkeypatch.setattr(backward_pass, "_prepare", lambda *arguments: [])
    monkeypatch.setattr(backward_pass, "_launches", Memo())
    monkeypatch.setattr(launching, "multiprocessors_of", lambda _: 132)
    monkeypatch.setattr(launching, "tile_counters", lambda problem, stream: (0, None))
    monkeypatch.setattr(driver, "current_device", lambda: -1)
    monkeypatch.setattr(driver, "current_stream", lambda _: 0)
    rows = torch.zeros(2, 1, 4, 24)

    def backward(key=QUERY, dout=QUERY, **mask):
        problem = Problem(QUERY, key, key, MaskSpec(**mask), 0.125)
        return backward_pass.backward(
            problem, Outputs(QUERY, rows), OutputGradients(dout), Gradients(QUERY, key, key, rows)
        )

    assert backward() is not None
    assert backward(dout=QUERY.new_ones(()).expand(QUERY.shape)) is None  # copied
    assert backward(k_lengths=torch.ones(2, dtype=torch.int32)) is None  # dK and dV are zeroed
    assert backward(key=QUERY[:, :, :, :1]) is None  # summed in float32, and copied back


def test_a_replay_needs_its_own_scratch():
    assert not backward_pass._replay(lambda: True, 16, torch.device("cpu"), address=1)
