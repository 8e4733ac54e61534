"""Set-up for the whole suite: markers, the Triton interpreter, threads and Hypothesis profiles."""

import importlib.util
import os
from unittest import mock

import hypothesis
import pytest
import torch

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when a kernel is defined
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # what cuBLAS asks of deterministic runs
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.harness")


def pytest_addoption(parser):
    parser.addoption(
        "--campaign",
        type=int,
        default=int(os.environ.get("ATTN_CAMPAIGN", "0")),
        metavar="EXAMPLES",
        help="run each property test on this many fresh examples; --hypothesis-seed repeats a run",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group(name): runs on one worker")  # xdist may be absent
    shared = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
    # Shrinking launches hundreds of kernels, and compiles some.
    phases = [phase for phase in hypothesis.Phase if phase.name in ("explicit", "generate") or not HAS_GPU]
    examples = config.getoption("campaign")
    hypothesis.settings.register_profile("quick", max_examples=40, derandomize=True, phases=phases, **shared)
    hypothesis.settings.register_profile("campaign", max_examples=examples or 2000, derandomize=False, **shared)
    chosen = config.getoption("hypothesis_profile", None)
    hypothesis.settings.load_profile(chosen or ("campaign" if examples else "quick"))


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    if os.environ.get("TRITON_INTERPRET") != "1" or importlib.util.find_spec("triton") is None:
        yield
        return
    from tests.interpreter import quickened

    with quickened():
        yield


@pytest.fixture(scope="session")
def nvrtc():
    from attn.jit import nvrtc

    try:
        return nvrtc.load()
    except nvrtc.Unavailable as error:
        pytest.skip(f"needs NVRTC: {error}")


@pytest.fixture(autouse=True)
def own_cache_when_patching(request):
    """A prepared launch would hide a patch from its test, or carry it into the next."""
    if "monkeypatch" not in request.fixturenames:
        yield
        return
    from attn.core.prepared import CACHE

    with mock.patch.dict(CACHE, clear=True):
        yield


@pytest.fixture(autouse=True)
def shared_gpu_memory():
    """Workers share one GPU, so none may keep the peak of its largest test."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


def pytest_runtest_setup(item):
    for marker in item.iter_markers():
        if reason := _missing_for(marker.name, marker.args):
            pytest.skip(reason)


def _missing_for(marker, names):
    from tests.harness.case import TARGET

    if marker in ("gpu", "hopper") and not HAS_GPU:
        return "needs a GPU, and torch sees none"
    if marker == "hopper" and TARGET.arch != "sm_90":
        return f"needs an sm_90 GPU, not {TARGET}"
    if marker == "target" and TARGET.arch not in names:
        return f"needs one of {', '.join(names)} as the GPU or as ATTN_TARGET"
    if marker == "download" and os.environ.get("ATTN_TEST_DOWNLOADS") != "1":
        return "downloads a model; set ATTN_TEST_DOWNLOADS=1 to allow that"
    return None
