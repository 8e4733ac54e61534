"""What a process needs for its first call."""

import sys

import pytest

from tests.test_structure import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cuda_tiled needs Linux")

SETUP = """
import sys, torch, attn
from tests.backends.cuda import without_gpu

started = without_gpu.pretend(compiles=True)
query = torch.zeros(1, 512, 2, 64, dtype=torch.bfloat16)
"""
TRAIN_AND_DECODE = """
attn.memory_efficient_attention(query[:, :1], query, query)
query.requires_grad_()
attn.memory_efficient_attention(query, query, query, attn.bias.LowerTriangularMask()).backward(query.detach())
assert {"attn_decode", "attn_forward", "attn_backward"} < {kernel.name for kernel in started}, started
assert "triton" not in sys.modules
"""


@pytest.mark.slow
def test_kernels_need_no_triton_and_compile_only_once(nvrtc, monkeypatch, tmp_path):
    monkeypatch.setenv("ATTN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run(SETUP + TRAIN_AND_DECODE, tmp_path)
    run(SETUP + "attn.jit.compiler.compile_source = None" + TRAIN_AND_DECODE, tmp_path)


def test_without_any_compiler_the_reference_runs_and_says_why(tmp_path):
    blocked = "import sys\nsys.modules.update(dict.fromkeys(['triton', 'cupy_backends', 'cuda.bindings']))"
    explained = """
chosen = attn.explain(query, query, query)
assert chosen.forward == "reference", chosen
assert "pip install cupy-cuda" in chosen.forward_reasons["cuda_tiled"][0], chosen
assert "Triton cannot be imported" in chosen.forward_reasons["triton_tiled"][0], chosen
"""
    run(blocked + SETUP + explained, tmp_path)
