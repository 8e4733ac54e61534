"""What the manual and `help()` promise. `test_structure.py` runs the examples, and `test_links.py` follows links."""

import importlib
import inspect
import pkgutil
import re

import pytest

from docs import kernel_table
from tests.test_links import PAGES

PUBLIC = ["attn", "attn.bias", "attn.cache", "attn.cache.tree", "attn.distributed"]
INTEGRATIONS = ["flash_attn", "flash_attn_3", "transformers", "vllm", "xformers"]

FOR_CLONES = ("README.md", "development.md", "benchmarks.md", "performance.md")
ONLY_IN_A_CLONE = re.compile(
    r"\b(?:examples|tests|benchmarks|docs)[./](?!md\b)\w+|-m benchmarks|(?:^|`)make \w+|install \S*\.[\[\s]", re.M
)


def test_the_kernel_table_is_current():
    page = kernel_table.PAGE.read_text(encoding="utf-8")
    assert kernel_table.table() in page, "run: python -m docs.kernel_table"


def test_features_on_different_kernels_cannot_share_a_row():
    with pytest.raises(ValueError, match="split the row"):
        kernel_table.cell("wide heads", [kernel_table.training(128), kernel_table.training(1024)], "sm_90")


@pytest.mark.parametrize("page", [page for page in PAGES if page.name not in FOR_CLONES], ids=lambda page: page.name)
def test_no_page_for_users_needs_a_clone(page):
    assert ONLY_IN_A_CLONE.findall(page.read_text(encoding="utf-8")) == [], "move these to development.md"


def is_ours(value):
    return (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__.startswith("attn")


def is_documented(value):
    """`dataclass` and `NamedTuple` make up a docstring from the signature."""
    text = inspect.getdoc(value)
    return bool(text) and not text.startswith(f"{getattr(value, '__name__', '')}(")


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_and_member_has_a_docstring(name):
    module = importlib.import_module(name)
    found = {each: getattr(module, each) for each in module.__all__ if is_ours(getattr(module, each))}
    classes = {each: value for each, value in found.items() if inspect.isclass(value)}
    for owner, cls in classes.items():
        assert vars(cls)["__doc__"], f"{owner} only inherits a docstring"
        for each, member in inspect.getmembers(cls):
            if not each.startswith("_") and (
                isinstance(member, property) or is_ours(getattr(member, "__func__", member))
            ):
                found[f"{owner}.{each}"] = member
    assert module.__doc__ and found
    assert [each for each, value in found.items() if not is_documented(value)] == []


@pytest.mark.parametrize("name", INTEGRATIONS)
def test_every_public_name_of_an_integration_has_a_docstring(name):
    package = importlib.import_module(f"attn.integrations.{name}")
    inside = [each.name for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    found = {
        f"{module.__name__}.{each}": value
        for module in [package, *(importlib.import_module(each) for each in inside if "._" not in each)]
        for each, value in vars(module).items()
        if not each.startswith("_") and is_ours(value) and value.__module__ == module.__name__
    }
    assert found
    assert [each for each, value in found.items() if not is_documented(value)] == []
