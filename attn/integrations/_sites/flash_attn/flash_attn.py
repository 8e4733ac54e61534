"""What `import flash_attn` finds in a process that has this directory on its path."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).parents[1] / "enter.py"))["enter"](__name__, "flash_attn")
