import os
import subprocess
import sys

import pytest

from tests.distributed.ranks import LOOPBACK
from tests.test_structure import EXAMPLE, ROOT

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
ON_LOOPBACK = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TEXT = "".join(f"Chapter {n}: {'the quick brown fox, ' * (n % 5 + 1)}\n\n\n" for n in range(40))


def torchrun(processes, *arguments):
    run = subprocess.run(
        [*TORCHRUN, *ON_LOOPBACK, f"--nproc-per-node={processes}", *arguments],
        cwd=ROOT,
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert run.returncode == 0, run.stderr[-3000:]
    return run.stdout


def test_the_manuals_example_runs_as_written(tmp_path):
    program = EXAMPLE.search((ROOT / "docs" / "distributed.md").read_text(encoding="utf-8"))[1]
    assert "assert_close(gather_sequence(out)" in program
    script = tmp_path / "script.py"
    script.write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{program}", encoding="utf-8")
    torchrun(3, script)


@pytest.mark.slow
def test_the_model_trains_under_torchrun_as_on_one_process(tmp_path):
    book = tmp_path / "book.txt"  # the default text differs from one Python to the next
    book.write_text(TEXT)
    printed = torchrun(2, "-m", "examples.context_parallel", book, "--steps=10", "--rows=1", "--context=255")
    rows = [line.split() for line in printed.splitlines() if line[:5].strip().isdigit()]
    steps, sharded, alone = ([float(cell) for cell in column] for column in zip(*rows, strict=True))
    assert steps == list(range(1, 11))
    assert sharded == pytest.approx(alone, abs=1e-3)
    assert alone[-1] < alone[0] - 4
