"""The release check, `make release`: attn as a user installs it, with no extra, run outside the checkout.

pip builds it, so this needs git, and the package index for setuptools.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import attn

ROOT = Path(__file__).parents[1]
INPUTS = """
import importlib.metadata, torch

device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
q, k, v = (torch.randn(2, 40, 4, 64, device=device, dtype=dtype, requires_grad=True) for _ in range(3))
"""
CHECK = """
import attn

with attn.count_backends() as counts:
    out = {call}
    ours = out, *torch.autograd.grad(out.sum(), (q, k, v))
assert counts, "attn never saw the call"
scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) / 8 + torch.ones(40, 40, device=device).tril().log()
out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.float()).to(dtype)
torch.testing.assert_close(ours, (out, *torch.autograd.grad(out.sum(), (q, k, v))), atol=1e-2, rtol=1e-2)
"""
# The flags of `python -m attn run`, what a program does first, and its causal call.
ALIASES = {
    "xformers": (
        [],
        "import xformers.ops as ops; assert importlib.metadata.version('xformers')",
        "ops.memory_efficient_attention(q, k, v, ops.LowerTriangularMask())",
    ),
    "flash_attn": (
        [],
        "from flash_attn import flash_attn_func; assert importlib.metadata.version('flash_attn')",
        "flash_attn_func(q, k, v, causal=True)",
    ),
    "flash_attn_3": (
        [],
        "from flash_attn_interface import flash_attn_func; assert importlib.metadata.version('flash_attn_3')",
        "flash_attn_func(q, k, v, causal=True)",
    ),
    "sdpa": (
        ["--sdpa"],
        "from torch.nn.functional import scaled_dot_product_attention as sdpa",
        "sdpa(*(each.transpose(1, 2) for each in (q, k, v)), is_causal=True).transpose(1, 2)",
    ),
}


def output_of(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def with_requirements(name, extras=()):
    """The installed distributions that `pip install name[extras]` brings."""
    yield (distribution := importlib.metadata.distribution(name))
    for each in map(Requirement, distribution.requires or ()):
        if each.marker is None or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield from with_requirements(each.name, each.extras)


def environment_with_only_torch(folder):
    """Its Python. Links stand in for a second download of torch."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    tops = {
        file.parts[0]: each.locate_file(file.parts[0]) for each in with_requirements("torch") for file in each.files
    }
    for name in tops.keys() - {"..", "__pycache__"}:
        (site / name).symlink_to(tops[name])
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A clone of what a commit of the working tree would hold."""
    folder = tmp_path_factory.mktemp("repository")
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    output_of(*git, "init", folder=folder)
    output_of(*git, "--git-dir", folder / ".git", "--work-tree", ROOT, "add", "--all", folder=ROOT)
    output_of(*git, "commit", "--no-verify", "--message", "release", folder=folder)
    output_of(*git, "reset", "--hard", folder=folder)
    return folder


@pytest.fixture(
    scope="module", params=[pytest.param(how, marks=pytest.mark.xdist_group(how)) for how in ("wheel", "git")]
)
def python(request, repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    python, pip = environment_with_only_torch(folder / "venv"), (sys.executable, "-m", "pip")
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        output_of(*pip, "wheel", "--no-deps", repository, folder=folder)
        (source,) = folder.glob("attn-*-py3-none-any.whl")
    log = output_of(*pip, "--python", python, "install", source, folder=folder)
    assert f"Successfully installed attn-{attn.__version__}" in log.splitlines()  # and nothing else
    return python


def test_the_readmes_example(python, tmp_path):
    example = re.search(r"^```python\n(.*?)^```$", (ROOT / "README.md").read_text(encoding="utf-8"), re.M | re.S)[1]
    check = "import sys; assert attn.__file__.startswith(sys.prefix), attn.__file__"
    output_of(python, "-c", example + check, folder=tmp_path)


def test_the_report(python, tmp_path):
    report = " ".join(output_of(python, "-m", "attn", folder=tmp_path).split())
    assert report.startswith(f"attn {attn.__version__} ")
    assert "cupy is not installed" in report and "reference ready" in report


@pytest.mark.parametrize("alias", ALIASES)
def test_an_unchanged_program(python, alias, tmp_path):
    flags, imports, call = ALIASES[alias]
    (tmp_path / "program.py").write_text(INPUTS + imports + CHECK.format(call=call), encoding="utf-8")
    output_of(python, "-m", "attn", "run", *flags, "program.py", folder=tmp_path)


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)[1] == attn.__version__
