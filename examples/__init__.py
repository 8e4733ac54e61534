"""Programs that use `attn`. Run them from the repository's root, as in `python -m examples.demo`."""
