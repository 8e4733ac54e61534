import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.ranks import LOOPBACK

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
ON_LOOPBACK = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TEXT = "".join(f"Chapter {n}: {'the quick brown fox, ' * (n % 5 + 1)}\n\n\n" for n in range(40))


def test_the_model_trains_under_torchrun_as_on_one_process(tmp_path):
    book = tmp_path / "book.txt"  # the default text differs from one Python to the next
    book.write_text(TEXT)
    example = ["-m", "examples.context_parallel", str(book), "--steps=10", "--rows=1", "--context=255"]
    run = subprocess.run(
        [*TORCHRUN, *ON_LOOPBACK, "--nproc-per-node=2", *example],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert run.returncode == 0, run.stderr[-3000:]
    rows = [line.split() for line in run.stdout.splitlines() if line[:5].strip().isdigit()]
    steps, sharded, alone = ([float(cell) for cell in column] for column in zip(*rows, strict=True))
    assert steps == list(range(1, 11))
    assert sharded == pytest.approx(alone, abs=1e-3)
    assert alone[-1] < alone[0] - 4
