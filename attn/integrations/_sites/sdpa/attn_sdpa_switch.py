"""What torch calls at the end of its import, in a process that has this directory on its path."""

import runpy
from pathlib import Path


def switch_on() -> None:
    runpy.run_path(str(Path(__file__).parents[1] / "enter.py"))["load"]("_switch").switch_on()
