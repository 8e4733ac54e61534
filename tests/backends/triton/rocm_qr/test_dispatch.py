"""Which backend each call gets on AMD GPUs, asked from any machine."""

import subprocess
import sys

import pytest
import torch

import attn
from attn import dispatch
from attn.api.arguments import make_call
from attn.backends.triton.common import availability
from attn.core.target import Target
from attn.ops.passes import specs_of
from tests.backends.triton_compile import ROOT

TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250")
CAUSAL = attn.bias.LowerTriangularFromBottomRightMask()
PACKED = attn.bias.BlockDiagonalCausalMask.from_seqlens([1000, 24], device="cpu")
PAGED = attn.bias.PagedBlockDiagonalPaddedKeysMask.from_seqlens([1024], [1024], torch.zeros(1, 4).int(), 256)


def explained(target, head_dim=128, value_dim=None, queries=1024, dtype=torch.bfloat16, codes=None, **options):
    query = torch.empty(1, queries, 4, head_dim, dtype=dtype, requires_grad=options.pop("training", False))
    key, value = (torch.zeros(1, 1024, 2, width, dtype=dtype) for width in (head_dim, value_dim or head_dim))
    if codes:
        key, value = (attn.QuantizedKV.quantize(tensor, codes) for tensor in (key, value))
    return attn.explain(query, key, value, **{"attn_bias": CAUSAL} | options, target=target)


TABLE = {
    "head_dim_128": ({}, "rocm_qr", "triton_tiled"),
    "training": ({"training": True}, "rocm_qr", "triton_tiled"),
    "head_dim_65": ({"head_dim": 65, "dtype": torch.float16}, "rocm_qr", "triton_tiled"),
    "head_dim_512": ({"head_dim": 512}, "rocm_qr", "triton_tiled"),
    "wide_values": ({"head_dim": 64, "value_dim": 128}, "rocm_qr", "triton_tiled"),
    "packed": ({"attn_bias": PACKED}, "rocm_qr", "triton_tiled"),
    "scores": ({"attn_bias": torch.ones(1024), "softcap": 30, "sinks": torch.ones(4)}, "rocm_qr", "triton_tiled"),
    "head_dim_64": ({"head_dim": 64}, "triton_tiled", "triton_tiled"),
    "dropout": ({"p": 0.1}, "triton_tiled", "triton_tiled"),
    "float32": ({"dtype": torch.float32}, "triton_tiled", "triton_tiled"),
    "paged_prefill": ({"attn_bias": PAGED}, "triton_tiled", "triton_tiled"),
    "quantized_prefill": ({"codes": "int8"}, "triton_tiled", None),
    "decode": ({"queries": 1}, "split_k", "triton_tiled"),
    "quantized_decode": ({"queries": 1, "codes": "int8"}, "split_k", None),
    "one_query_in_training": ({"queries": 1, "training": True}, "rocm_qr", "triton_tiled"),
    "float64": ({"dtype": torch.float64}, "reference", "reference"),
    "head_dim_640": ({"head_dim": 640}, "reference", "reference"),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("call", TABLE)
def test_table(target, call):
    options, *expected = TABLE[call]
    explanation = explained(target, **options)
    assert [explanation.forward, explanation.backward] == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"p": 0.1}, "dropout"),
        ({"dtype": torch.float32}, "float32"),
        ({"head_dim": 520}, "520"),
        ({"attn_bias": PAGED}, "paged"),
        ({"codes": "int4"}, "quantized"),
    ],
)
def test_forcing_it_on_an_unfit_call_says_why(options, words):
    explanation = explained("gfx942", op="rocm_qr", **options)
    assert explanation.forward is None
    assert words in explanation.forward_reasons["rocm_qr"][0]


@pytest.mark.parametrize(("target", "head_dim", "words"), [("sm_100", 128, "AMD"), ("gfx942", 64, "above 64")])
def test_op_runs_it_where_dispatch_would_not(target, head_dim, words):
    assert words in explained(target, head_dim).forward_reasons["rocm_qr"][0]
    explanation = explained(target, head_dim, op=("rocm_qr", None), training=True)
    assert (explanation.forward, explanation.backward) == ("rocm_qr", "triton_tiled")


@pytest.mark.parametrize("target", ["gfx803", "gfx906", "gfx90c", "gfx1030"])
def test_a_gpu_without_matrix_cores_gets_the_reference(target):
    explanation = explained(target)
    assert explanation.forward == "reference"
    assert "matrix cores" in explanation.forward_reasons["rocm_qr"][0]


def specs_here(arch):
    query = torch.empty(1, 1024, 1, 128, dtype=torch.bfloat16)
    call = make_call(query, query, query, None, 0.0, None, None, None, None, None, False)
    return specs_of(call, target=Target("rocm", arch))


def test_gfx1250_warns_of_a_triton_that_cannot_serve_it(monkeypatch):
    def chosen(arch, version):
        monkeypatch.setattr(availability, "installed_version", lambda: version)
        return dispatch.choose(specs_here(arch)[0]).backend

    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(dispatch, "_warned", set())
    with pytest.warns(UserWarning, match=r"needs Triton 3\.7\.1 or later on gfx1250, not 3\.6\.0"):
        assert chosen("gfx1250", (3, 6, 0)) == "reference"
    assert chosen("gfx1250", (3, 7, 1)) == chosen("gfx942", (3, 6, 0)) == "rocm_qr"


def test_a_rocm_machine_never_imports_cupy():
    program = f"""
import sys
from {__name__} import dispatch, specs_here
for spec in specs_here("gfx942"):
    for implementation in dispatch.PRIORITY:
        dispatch.refusals(implementation, spec)
print([name for name in sys.modules if name.startswith("cupy")])
"""
    finished = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert finished.stdout.strip() == "[]", finished.stderr


def test_installing_attn_or_its_tools_keeps_rocms_own_triton():
    """Every distribution of Triton installs the same folder, so asking for one could overwrite another."""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = {"required": project["dependencies"], **project["optional-dependencies"]}
    assert [name for name, packages in groups.items() if "triton" in " ".join(packages)] == ["test"]
