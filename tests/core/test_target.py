"""ATTN_TARGET: which cards a GPU may stand in for, and what dispatch then does. No GPU is needed."""

import pytest
import torch

import attn
from attn.backends import cuda
from attn.core import target
from attn.core.target import Target
from attn.jit.nvrtc import Nvrtc


@pytest.fixture
def target_on(monkeypatch):
    def target_on(own, name):
        monkeypatch.setattr(target, "hardware_of", lambda device: target.target_named(own)._replace(here=True))
        monkeypatch.setenv("ATTN_TARGET", name)
        return target.target_of.__wrapped__(torch.device("cuda"))

    return target_on


@pytest.mark.parametrize(
    ("own", "name"), [("sm_90", "sm_90"), ("sm_90", "sm_80"), ("sm_90", "sm_75"), ("sm_120", "sm_89")]
)
def test_a_gpu_stands_in_for_itself_and_for_older_cards(target_on, own, name):
    assert target_on(own, name) == Target("cuda", name)


@pytest.mark.parametrize(
    ("own", "name", "advice"),
    [
        ("sm_86", "sm_90", "It can run sm_86, sm_75."),
        ("sm_89", "sm_80", "It can run sm_89, sm_75, sm_86."),  # which has more shared memory
        ("sm_100", "sm_90", "It can run sm_100, sm_75"),  # whose wgmma no other card has
        ("sm_90", "86", "It can run sm_90, sm_75, sm_80, sm_86"),
        ("gfx942", "sm_80", "Only NVIDIA GPUs stand in"),
    ],
)
def test_a_card_that_the_gpu_cannot_play_is_an_error(target_on, own, name, advice):
    with pytest.raises(ValueError, match=f"ATTN_TARGET is '{name}', which this {own} GPU cannot run. {advice}"):
        target_on(own, name)


def test_it_leaves_a_cpu_alone_and_may_be_empty(target_on):
    assert target_on("cpu", "sm_86") == Target("cpu")
    assert target_on("sm_90", "") == Target("cuda", "sm_90")


def kernels_on(card, dtype=torch.float16, head_dim=128, **options):
    query = torch.empty(2, 2048, 8, head_dim, dtype=dtype, device="meta", requires_grad=True)
    explanation = attn.explain(query, query, query, target=card, **options)
    return explanation.forward_implementation, explanation.backward_implementation


@pytest.mark.parametrize("card", ["sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_120", "sm_121"])
def test_cards_with_mma_sync_train_on_the_cuda_kernels(card):
    assert kernels_on(card) == kernels_on(card, head_dim=256) == ("cuda_tiled_sm80", "cuda_tiled_sm80")


@pytest.mark.parametrize(
    ("card", "options", "expected"),
    [
        ("sm_100", {}, ("triton_tiled", "triton_tiled")),
        ("sm_86", {"dtype": torch.float32}, ("triton_tiled", "triton_tiled")),
        ("sm_86", {"head_dim": 512}, ("triton_tiled", "triton_tiled")),
        ("sm_86", {"deterministic": True}, ("cuda_tiled_sm80", "triton_tiled")),
        ("sm_75", {"dtype": torch.bfloat16}, ("reference", "reference")),
        ("sm_75", {"output_dtype": torch.bfloat16}, ("reference", "reference")),
        ("sm_75", {"head_dim": 264}, ("reference", "reference")),
    ],
)
def test_what_they_leave_to_other_backends(card, options, expected):
    assert kernels_on(card, **options) == expected


def test_blackwell_needs_a_compiler_that_knows_it(monkeypatch):
    monkeypatch.setattr(cuda, "_installation_refusals", tuple)
    monkeypatch.setattr(cuda.nvrtc, "load", lambda: Nvrtc("CuPy", (12, 6), None))
    (refusal,) = cuda.TILED_SM80.machine_refusals(Target("cuda", "sm_120"))
    assert "NVRTC 12.8 or later for sm_120, not 12.6" in refusal[0]
    assert not list(cuda.TILED_SM80.machine_refusals(Target("cuda", "sm_89")))
