"""What `import xformers` finds in a child process that has inherited the alias's directory on its path."""

import sys

from attn.integrations.xformers import install

del sys.modules[__name__]
install()
