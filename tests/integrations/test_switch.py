"""On a CPU the switch needs `always=True`. On a GPU these tests use it as a user would."""

import copy
import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa  # imported before the switch, as programs do

import attn
from attn.backends import cuda
from attn.backends.triton.common import availability
from attn.core.target import Target
from attn.integrations import _switch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PADDING = (torch.arange(9) >= torch.tensor([[9], [4]])).to(DEVICE)
FUTURE = torch.ones(9, 9, dtype=torch.bool, device=DEVICE).triu(1)
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def new(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def passes(counts):
    """attn's (forward, backward) passes, and the calls that were left to torch."""
    ours = [
        sum(n for (each, name), n in counts.items() if each == way and name != "torch")
        for way in ("forward", "backward")
    ]
    return *ours, counts["forward", "torch"]


def compare(run, switched=None):
    expected = run()
    with attn.sdpa_switch(always=DEVICE == "cpu"), attn.count_backends() as counts:
        found = (switched or run)()
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)
    return passes(counts)


def step(model, *inputs, **options):
    out = model(*inputs, **options)
    out = out[0] if isinstance(out, tuple) else out
    return out, torch.autograd.grad(out.square().mean(), list(model.parameters()), materialize_grads=True)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True, device=DEVICE)
    return nn.TransformerEncoder(layer, 2)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.5}, {"attn_mask": ~PADDING[:, None, None]}])
def test_the_function(mode, options):
    operands = [new(2, 9, 2, 16).transpose(1, 2) for _ in range(3)]
    with mode():
        assert compare(lambda: [sdpa(*operands, **options), sdpa(*operands[::-1], **options)]) == (2, 0, 0)
        # On a GPU torch's own result is contiguous with some kernels only.
        packed = functools.partial(sdpa, *(each.contiguous() for each in operands), **options)
        assert compare(lambda: packed().flatten(), lambda: packed().view(-1)) == (1, 0, 0)


def test_torchs_causal_biases_keep_their_meaning():
    query, key = new(1, 2, 4, 16), new(1, 2, 9, 16)
    assert compare(lambda: sdpa(query, key, key, causal_upper_left(4, 9))) == (1, 0, 0)
    compare(lambda: sdpa(query, key, key, causal_lower_right(4, 9)))


MASKS = {
    "none": {},
    "padding": {"src_key_padding_mask": PADDING},
    "causal": {"mask": FUTURE, "is_causal": True},
    "both": {"mask": FUTURE, "src_key_padding_mask": PADDING},
}


@pytest.mark.parametrize("masks", MASKS)
def test_an_encoder_in_training_and_on_its_fast_path(masks):
    model, x = encoder(), new(2, 9, 32)
    assert compare(lambda: step(model, x, **MASKS[masks])) == (2, 2, 0)
    with torch.inference_mode():
        assert compare(lambda: model.eval()(x, **MASKS[masks])) == (2, 0, 0)


@pytest.mark.parametrize("masks", ["a position bias", "an empty row"])
def test_the_fast_path_follows_training_where_torchs_gives_nan(masks):
    model, x = encoder(), new(2, 9, 32)
    padding = PADDING if masks == "a position bias" else PADDING | PADDING[:, -1:]
    given = new(9, 9), torch.where(padding, -torch.inf, 0)
    with sdpa_kernel(SDPBackend.MATH):
        expected = copy.deepcopy(model).double()(x.double(), *(each.double() for each in given)).float()
    with torch.inference_mode():
        assert compare(lambda: expected, lambda: model.eval()(x, *given)) == (2, 0, 0)


def test_multi_head_attention_runs_on_attn_unless_it_must_return_weights():
    layer, x, memory = nn.MultiheadAttention(32, 2, batch_first=True, device=DEVICE), new(2, 5, 32), new(2, 9, 32)
    assert compare(lambda: step(layer, x, memory, memory, PADDING, need_weights=False)) == (1, 1, 0)
    with torch.no_grad():
        assert compare(lambda: layer.eval()(memory, memory, memory, PADDING, need_weights=False)) == (1, 0, 0)
        assert compare(lambda: layer(memory, memory, memory, PADDING)) == (0, 0, 1)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_compiled(mode):
    torch.compiler.reset()
    model, x = encoder().layers[0].train(mode is torch.enable_grad), new(2, 9, 32)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with mode():
        if model.training:
            assert compare(lambda: step(model, x), lambda: step(compiled, x)) == (1, 1, 0)
            return
        compare(lambda: model(x), lambda: compiled(x))  # torch 2.11 also runs the layer to learn its result's shape
        assert compare(lambda: model(x), lambda: compiled(x)) == (1, 0, 0)
        x = new(2, 9, 2, 16).transpose(1, 2)
        function = torch.compile(lambda x: sdpa(x, x, x), fullgraph=True, backend="aot_eager", dynamic=True)
        assert compare(lambda: sdpa(x, x, x), lambda: function(x)) == (1, 0, 0)


def test_a_frame_that_the_compiler_gave_up():
    def layers(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = sdpa(x, x, x)
        return x

    torch.compiler.reset()
    x, graphs = new(2, 2, 9, 16), []
    compiled = torch.compile(layers, backend=lambda graph, _: graphs.append(graph) or graph)
    assert compare(lambda: layers(x), lambda: compiled(x)) == (2, 0, 0) and not graphs


def test_transforms():
    x, tangent = new(2, 2, 9, 2, 16).transpose(2, 3)

    def attend(x):
        return sdpa(x, x, x, is_causal=True)

    gradient = torch.func.grad(lambda x: attend(x).square().sum())
    assert compare(lambda: gradient(x)) == (0, 0, 1)
    assert compare(lambda: torch.vmap(gradient)(x[:, None])) == (0, 0, 1)

    def consistency_step():
        out, change = torch.func.jvp(attend, (x.requires_grad_(),), (tangent,))
        return change, torch.autograd.grad((out - change.detach()).square().sum(), x)

    x = x.clone()
    assert compare(sdpa_kernel(SDPBackend.MATH)(consistency_step), consistency_step) == (1, 1, 0)


def test_what_torch_does_better_stays_with_torch():
    x = torch.randn(1, 2, 5, 8)
    expected = sdpa(x, x, x)
    with attn.sdpa_switch(), attn.count_backends() as counts:
        assert torch.equal(sdpa(x, x, x), expected)
        sdpa(*[x.to(DEVICE, torch.float64)] * 3)
        with attn.sdpa_switch(always=True), sdpa_kernel(SDPBackend.MATH):
            sdpa(*[x.to(DEVICE)] * 3)
    assert counts == {("forward", "torch"): 3}


def test_blocks_may_overlap_and_leave_nothing_behind():
    x, tag = torch.randn(1, 2, 5, 8), torch.compiler.config.cache_key_tag
    first, second = attn.sdpa_switch(), attn.sdpa_switch(always=True)
    with attn.count_backends() as counts:
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        sdpa(x, x, x)
        assert torch.compiler.config.cache_key_tag != tag
        second.__exit__(None, None, None)
        with pytest.raises(ValueError, match="same length"), attn.sdpa_switch(always=True):
            sdpa(x, x, x[:, :, 1:])
        sdpa(x, x, x)
    assert counts == {("forward", "reference"): 1} and torch.compiler.config.cache_key_tag == tag


@pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="needs timm")
def test_a_timm_vit():
    from timm.models import VisionTransformer

    model = VisionTransformer(img_size=16, patch_size=4, embed_dim=32, depth=2, num_heads=2).to(DEVICE)
    images = new(2, 3, 16, 16)
    assert compare(lambda: step(model, images)) == (2, 2, 0)


def test_a_diffusers_transformer():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}
    model = diffusers.DiTTransformer2DModel(**sizes).to(DEVICE).eval()
    latents, labels = new(2, 4, 8, 8), torch.tensor([1, 2], device=DEVICE)
    assert compare(lambda: step(model, latents, labels, labels, return_dict=False)) == (2, 2, 0)


@pytest.mark.parametrize("imports", ["torch, attn", "attn, torch"])
def test_the_flag_of_run(imports, tmp_path):
    (tmp_path / "script.py").write_text(
        f"""
import {imports}
with attn.count_backends() as counts:
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 5, 8))
print(dict(counts))
"""
    )
    command = [sys.executable, "-m", "attn", "run", "--sdpa", tmp_path / "script.py"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert (finished.stdout, finished.stderr) == ("{('forward', 'torch'): 1}\n", "")


def pretend_to_have(monkeypatch, card, has_c_compiler):
    monkeypatch.setattr(availability, "_has_c_compiler", lambda: has_c_compiler)
    monkeypatch.setattr(cuda, "_installation_refusals", tuple)
    monkeypatch.setattr(_switch, "target_of", lambda device: Target("cuda", card))
    monkeypatch.setattr(_switch, "_ready_on", _switch._ready_on.__wrapped__)


@pytest.mark.parametrize(
    ("card", "dtype", "head_dim", "is_taken"),
    [
        ("sm_90", torch.bfloat16, 128, True),
        ("sm_90", torch.float32, 128, False),
        ("sm_90", torch.float16, 20, False),
        ("sm_90", torch.float16, 512, False),
        ("sm_80", torch.float16, 128, True),
        ("sm_100", torch.float16, 128, False),
    ],
)
def test_without_a_c_compiler_it_takes_what_the_cuda_kernels_run(monkeypatch, card, dtype, head_dim, is_taken):
    pretend_to_have(monkeypatch, card, has_c_compiler=False)
    assert _switch._has_kernels(torch.device("cuda"), dtype, head_dim, head_dim) == is_taken


@pytest.mark.parametrize(("head_dim", "is_taken"), [(128, True), (1024, False)])
@pytest.mark.parametrize("has_c_compiler", [True, False])
def test_a_head_dim_may_be_symbolic(monkeypatch, has_c_compiler, head_dim, is_taken):
    pretend_to_have(monkeypatch, "sm_90", has_c_compiler)
    (width,) = FakeTensorMode(shape_env=ShapeEnv()).from_tensor(torch.empty(head_dim), static_shapes=False).shape
    assert isinstance(width, torch.SymInt)
    assert bool(_switch._has_kernels(torch.device("cuda"), torch.float16, width, width)) == is_taken
