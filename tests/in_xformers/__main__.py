"""xformers' own tests, under the alias. `make xformers` fetches its source distribution and runs this.

    python -m tests.in_xformers build/xformers-0.0.35.tar.gz -n 8 --cases 12 --seconds 80

It needs no network. What follows the archive goes to pytest, to which `plugin.py` adds its options.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
SOURCES = re.compile(
    r"[^/]+/(xformers/attn_bias_utils"
    r"|tests/test_(mem_eff_attention|fmha_\w+|indexing|rope_padded|splitk_reference|tree_attention|unbind))\.py"
)
# Nearly all of the tests ask for a GPU. With these edits, in this order, they take a CPU for an H100.
FOR_A_CPU = {
    r"(?m)^(if|_devices \+= .* if) torch\.cuda\.is_available\(\)": r"\1 False",
    r"(?m)^compute_capability = \(0, 0\)": "compute_capability = (9, 0)",
    r"torch\.cuda\.is_available\(\)": "True",
    r"torch\.version\.cuda": "str(12)",
    r'"cuda"|torch\._C\._get_accelerator\(\)\.type': '"cpu"',
    r"\.cuda\(\)": ".cpu()",
    r"torch\.cuda\.(synchronize|Stream)\(\)": "None",
}


def unpack(archive, package):
    package.mkdir()
    (package / "__init__.py").touch()
    shutil.copy(HERE / "plugin.py", package / "conftest.py")
    shutil.copy(HERE / "utils.py", package)
    edits = {} if torch.cuda.is_available() else FOR_A_CPU
    with tarfile.open(archive) as members:
        for name in filter(SOURCES.fullmatch, members.getnames()):
            source = members.extractfile(name).read().decode()
            for pattern, replacement in edits.items():
                source = re.sub(pattern, replacement, source)
            (package / Path(name).name).write_text(source, encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", type=Path, help="xformers' source distribution")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for pytest")
    options = parser.parse_args()
    if not options.archive.is_file():
        parser.error(f"there is no {options.archive}: `make xformers` fetches it")

    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")])),
        # The workers share the cores and the GPU's memory.
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    }
    with tempfile.TemporaryDirectory() as folder:
        unpack(options.archive, package := Path(folder, "xformers_tests"))
        pytest = ["-m", "pytest", package, "--rootdir", package, "-c", os.devnull, "-q", "--tb=short", "-W", "ignore"]
        return subprocess.call([sys.executable, "-m", "attn", "run", *pytest, *options.arguments], env=environment)


if __name__ == "__main__":
    sys.exit(main())
