"""diffusers gets our backend whichever is imported first. `under_alias/diffusers_models.py` tests its results."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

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
