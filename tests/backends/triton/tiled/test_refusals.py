import sys
import sysconfig

import pytest
import torch

import attn
from attn.backends.triton.common import availability
from attn.backends.triton.tiled import TILED
from attn.core.target import Target, target_named

H100 = Target("cuda", "sm_90")


def said(refusals):
    return "; ".join(map(str, refusals))


def explained(target, dtype=torch.bfloat16, value_dim=64):
    query, value = (torch.empty(1, 128, 1, width, dtype=dtype) for width in (64, value_dim))
    return attn.explain(query, query, value, target=target)


@pytest.mark.parametrize(("changes", "words"), [({"dtype": torch.float64}, "float64"), ({"value_dim": 513}, "513")])
def test_refusal_names_the_value(changes, words):
    explanation = explained("sm_80", **changes)
    assert words in said(explanation.forward_reasons["triton_tiled"])
    assert words in said(explanation.backward_reasons["triton_tiled"])


@pytest.mark.parametrize(("version", "words"), [(None, "cannot be imported"), ((3, 5, 1), "not 3.5.1")])
def test_missing_or_old_triton_is_refused_with_a_mend_on_this_machine_only(monkeypatch, version, words):
    monkeypatch.setattr(availability, "installed_version", lambda: version)
    (refusal,) = TILED.machine_refusals(H100)
    assert words in refusal.reason
    assert "torch" in refusal.mend
    assert not said(TILED.machine_refusals(target_named("sm_90")))


def test_missing_c_compiler_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(availability, "installed_version", lambda: (3, 6, 0))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "C compiler" in said(TILED.machine_refusals(H100))


def test_triton_for_windows_needs_no_other_compiler(monkeypatch, tmp_path):
    monkeypatch.setattr(availability, "installed_version", lambda: (3, 6, 0))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "win32")
    assert "compiler" not in said(TILED.machine_refusals(H100))


def test_missing_python_headers_are_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(availability, "installed_version", lambda: (3, 6, 0))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path / "include"))
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setenv("CPATH", str(tmp_path))
    monkeypatch.delenv("C_INCLUDE_PATH", raising=False)
    assert "Python.h" in said(TILED.machine_refusals(H100))
    (tmp_path / "Python.h").touch()
    assert not said(TILED.machine_refusals(H100))


@pytest.mark.parametrize(
    ("arch", "too_old", "oldest"),
    [("sm_107", (3, 8, 0), (3, 9, 0)), ("sm_110", (3, 6, 0), (3, 7, 0)), ("gfx1170", (3, 8, 0), (3, 9, 0))],
)
def test_a_new_gpu_needs_a_triton_that_knows_it(monkeypatch, arch, too_old, oldest):
    target = target_named(arch)._replace(here=True)
    for version in (too_old, oldest):
        monkeypatch.setattr(availability, "installed_version", lambda version=version: version)
        assert (f"or later on {arch}" in said(TILED.machine_refusals(target))) == (version == too_old)


def test_old_gpus_are_refused():
    assert "not sm_75" in said(TILED.machine_refusals(target_named("sm_75")))


def test_cpu_needs_the_interpreter_and_is_never_chosen(monkeypatch):
    cpu = Target("cpu")
    monkeypatch.setattr(availability, "installed_version", lambda: (3, 6, 0))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert "GPU" in said(TILED.machine_refusals(cpu))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert not said(TILED.machine_refusals(cpu))
    assert "interpreter" in said(explained(None).forward_reasons["triton_tiled"])
    assert explained("sm_100").forward == "triton_tiled"
