"""What `import xformers` finds in a process that has inherited the alias's directory on its path."""

import importlib.util
import sys
from pathlib import Path

found = importlib.util.find_spec("attn")
if found is None:  # a clone that is not installed, which the parent ran from
    sys.path.append(str(Path(__file__).parents[4]))
elif found.submodule_search_locations is None:
    # Not an ImportError, which programs take to mean that they should do without xformers.
    raise RuntimeError(f"{found.origin} hides the package attn, which stands in for xformers: rename that file")

from attn.integrations.xformers import install  # noqa: E402

del sys.modules[__name__]
install()
