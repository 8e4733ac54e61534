"""The entry point that vLLM loads in every process."""

import pkgutil
import re
from pathlib import Path

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

import attn.integrations.vllm

CUSTOM = AttentionBackendEnum.CUSTOM


def test_the_plugin_fills_only_an_empty_slot():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8")
    plugin = pkgutil.resolve_name(re.search(r'"vllm.general_plugins"\]\nattn = "(.*)"', project)[1])
    CUSTOM.clear_override()
    plugin()
    assert CUSTOM.get_class().__module__.startswith("attn.")

    register_backend(CUSTOM, "someone.Else")
    plugin()
    assert CUSTOM.get_path() == "someone.Else"
    attn.integrations.vllm.register()
    assert CUSTOM.get_class().__module__.startswith("attn.")
