"""diffusers gets our backend whichever is imported first. `under_alias/diffusers_models.py` tests its results."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attn

PROGRAM = """
from diffusers.models.attention_dispatch import dispatch_attention_fn
import torch

query, key, value = torch.randn(3, 1, 5, 2, 8)
out = dispatch_attention_fn(query, key, value, (torch.arange(5) == 0).view(1, 1, 1, 5), backend="xformers")
torch.testing.assert_close(out, value[:, :1].expand_as(out))
"""


@pytest.mark.skipif(importlib.util.find_spec("diffusers") is None, reason="needs diffusers")
@pytest.mark.parametrize("first", ["alias", "diffusers"])
def test_a_bool_mask_hides_keys(first, tmp_path):
    script = tmp_path / "program.py"
    script.write_text("import attn; attn.integrations.xformers.install()" * (first == "alias") + PROGRAM)
    command = [sys.executable, *["-m", "attn", "run"] * (first == "diffusers"), script]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(("groups", "heads"), [(2, 3), (1, 3), (2, 1)])
def test_grouped_heads_take_a_bias_with_all_the_heads_in_one_dimension(groups, heads):
    """As diffusers' own xformers backend passes it."""
    query, key, value = torch.randn(3, 2, 5, groups, heads, 8)
    bias = torch.randn(2, groups * heads, 5, 5, requires_grad=True)
    found = attn.memory_efficient_attention(query, key, value, bias).flatten(2, 3)
    expected = attn.memory_efficient_attention(*(each.flatten(2, 3) for each in (query, key, value)), bias)
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), bias)) for out in (found, expected)))
