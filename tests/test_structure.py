"""The shape of the package, and the examples in its manual."""

import ast
import collections
import functools
import graphlib
import importlib.util
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from attn.core.kinds import Kind
from attn.core.mask import MaskSpec
from attn.core.prepared import declared, describer
from attn.ops.call import Call
from attn.ops.preparing import BackwardArguments, ForwardArguments

ROOT = Path(__file__).parents[1]
# From the bottom. All else is built on top of them.
LAYERS = ["core", "scores", "jit", "backends", "dispatch", "ops", "bias", "api"]
HEAVY = ("triton", "cupy", "cupy_backends")

EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# An example that cannot run alone on a CPU says so to its reader, in its first line.
CANNOT_RUN = re.compile(r"# Needs (a GPU|a Hopper GPU|a download|several processes)\b")
OPTIONAL = ("transformers", "diffusers")


def height(module):
    if module.startswith("attn.scores.expression"):  # a record, which those of core hold
        return 0
    part = module.removeprefix("attn.").partition(".")[0]
    return LAYERS.index(part) if part in LAYERS else len(LAYERS)


@functools.cache
def modules():
    """The nodes of each, by its name. A package's ends in `__init__`."""
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): list(ast.walk(ast.parse(path.read_bytes())))
        for path in (ROOT / "attn").rglob("*.py")
    }


def imports_in(module):
    """Wherever they stand: an import inside a function points somewhere too."""
    package = module.rpartition(".")[0]
    for node in modules()[module]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def run(program, directory):
    """In a fresh interpreter, set up as a user's would be."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")]))
    script = directory / "program.py"
    script.write_text(program, encoding="utf-8")
    finished = subprocess.run([sys.executable, script], cwd=directory, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_imports_point_down():
    edges = {(module, name) for module in modules() for name in imports_in(module) if name.partition(".")[0] == "attn"}
    assert ("attn.ops.preparing", "attn.dispatch") in edges
    assert {(module, name) for module, name in edges if height(name) > height(module)} == set()


def test_imports_make_no_circle():
    def module_of(name):
        owner = name.rpartition(".")[0]
        return next(
            (each for each in (name, f"{name}.__init__", owner, f"{owner}.__init__") if each in modules()), None
        )

    graph = {module: set(map(module_of, imports_in(module))) - {None} for module in modules()}
    assert "attn.core.kinds" in graph["attn.core.prepared"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the circle


def test_only_one_module_uses_private_names_of_torch():
    """A private attribute is taken for torch's unless it is ours, or is listed here."""
    known = {
        "_asdict",
        "_field_defaults",
        "_fields",
        "_make",
        "_replace",
        "_getframe",
        "_length_",
        "_type_",
    }  # Python's
    for node in itertools.chain(*modules().values()):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            known.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            known.add(node.id if isinstance(node, ast.Name) else node.attr)

    def private_names(module):
        yield from (name for name in imports_in(module) if re.match(r"torch(\.\w+)*\._[^_]", name))
        of_another_library = re.search(r"\.(transformers|_diffusers|vllm)\b", module)
        for node in modules()[module]:
            if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
                foreign = node.attr not in known and not of_another_library
                if foreign or node.attr == "_version" or ast.unparse(node).startswith("torch."):
                    yield ast.unparse(node)

    found = {module: names for module in modules() if (names := set(private_names(module)))}
    assert {"torch._C", "tensor._version", "torch.utils._pytree"} <= found.pop("attn.core.torch_private")
    assert found == {}


def test_no_two_classes_have_one_name():
    owners = collections.defaultdict(list)
    for module, nodes in modules().items():
        if not module.startswith("attn.integrations.xformers"):  # whose names are xformers'
            for node in nodes:
                if isinstance(node, ast.ClassDef):
                    owners[node.name].append(module)
    assert owners["MaskSpec"] == ["attn.core.mask"]
    assert {name: found for name, found in owners.items() if len(found) > 1} == {}


@pytest.mark.parametrize("record", [ForwardArguments, BackwardArguments, Call, MaskSpec])
def test_every_field_of_a_call_has_a_kind(record):
    kinds = declared(record)
    assert tuple(kinds) == record._fields
    assert all(isinstance(kind, Kind) or kind in (Call, MaskSpec) for kind in kinds.values())


def test_a_field_without_a_kind_is_refused():
    class Options(NamedTuple):
        temperature: float

    with pytest.raises(TypeError, match=r"Options\.temperature must be declared"):
        describer(Options)


def test_cuda_sources_keep_to_120_columns():
    sources = [path for suffix in ("cu", "cuh") for path in (ROOT / "attn").rglob(f"*.{suffix}")]
    assert sources
    too_long = [
        f"{path.name}:{number}"
        for path in sources
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
        if len(line) > 120
    ]
    assert too_long == []


@pytest.mark.parametrize(
    ("name", "submodules"),
    [
        ("attn", {*LAYERS, "integrations"}),
        ("attn.bias", set()),
        ("attn.cache", {"tree"}),
        ("attn.distributed", set()),
    ],
)
def test_every_public_name_is_meant_and_in_the_manual(name, submodules):
    module = importlib.import_module(name)
    visible = {each for each in vars(module) if not each.startswith("_")}
    assert visible - submodules == set(module.__all__) - submodules
    manual = " ".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert set(module.__all__) - set(re.findall(r"\w+", manual)) == set()


def test_import_loads_no_compiler_and_starts_no_gpu(tmp_path):
    program = f"""
import sys, torch
before = set(sys.modules)
import attn
loaded = set({HEAVY + OPTIONAL}) & (set(sys.modules) - before)
assert not loaded, loaded
assert not torch.cuda.is_initialized()
"""
    run(program, tmp_path)


def test_both_passes_work_without_triton_and_cupy(tmp_path):
    program = f"""
import sys
sys.modules.update(dict.fromkeys({HEAVY}))
import torch, attn, attn.__main__

device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
inputs = [torch.randn(2, 40, 4, 64, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]
mask = attn.bias.LowerTriangularMask()
chosen = attn.explain(*inputs, mask)
# On an NVIDIA GPU, cuda-bindings alone can run the CUDA kernels.
backend = "cuda_tiled" if device == "cuda" and torch.version.cuda else "reference"
assert chosen.forward == chosen.backward == backend, chosen

out = attn.memory_efficient_attention(*inputs, mask)
heads_first = (tensor.transpose(1, 2) for tensor in inputs)
expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
ours, theirs = ((result, *torch.autograd.grad(result.sum(), inputs)) for result in (out, expected))
torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=1e-2)
attn.__main__.main([])
"""
    run(program, tmp_path)


def examples_of(page):
    """The page's examples as one program, each on the lines that it has there."""
    text, program = page.read_text(encoding="utf-8"), ""
    for example in EXAMPLE.finditer(text):
        needs = CANNOT_RUN.match(example[1])
        if not needs or (needs[1] == "a GPU" and torch.cuda.is_available()):
            program += "\n" * (text.count("\n", 0, example.start(1)) - program.count("\n")) + example[1]
    return program


PAGES = [page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if examples_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_as_written(page, tmp_path):
    program = examples_of(page)
    for package in OPTIONAL:
        if re.search(rf"^(from|import) {package}\b", program, re.MULTILINE) and not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    run(program, tmp_path)
