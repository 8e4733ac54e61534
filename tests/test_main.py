import dataclasses
import subprocess
import sys

import pytest
import torch

from attn import dispatch
from attn.__main__ import main
from attn.backends.base import Refusal


def test_report_names_versions_and_every_backend_with_its_mend(capsys, monkeypatch):
    def missing(entry):
        return dataclasses.replace(entry, machine_refusals=lambda target: [Refusal("it is missing", "install it")])

    entries = [missing(each) if each.backend == "triton_tiled" else each for each in dispatch.PRIORITY]
    monkeypatch.setattr(dispatch, "PRIORITY", entries)
    main([])
    report = " ".join(capsys.readouterr().out.split())
    assert f"torch {torch.__version__}" in report
    assert "triton_tiled off: it is missing (install it)" in report
    assert "reference ready" in report
    assert all(name in report for name in dispatch.backend_names())


def test_report_on_another_machine(capsys):
    main(["--target", "sm_80"])
    report = " ".join(capsys.readouterr().out.split())
    assert "sm_80, with its packages installed" in report
    assert "triton_tiled ready" in report
    with pytest.raises(SystemExit):
        main(["--target", "h100"])
    assert "'h100'" in capsys.readouterr().err


def test_import_is_light_and_a_flop_counter_loaded_later_still_counts():
    program = """
import sys, torch
before = set(sys.modules)
import attn
assert not {"triton", "cupy", "torch._dynamo"} & (set(sys.modules) - before) and not torch.cuda.is_initialized()
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    attn.memory_efficient_attention(*[torch.ones(1, 3, 8, device="meta")] * 3)
print(counter.get_total_flops())
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.stdout.strip() == str(2 * 9 * 16), finished.stderr
