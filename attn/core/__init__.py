"""The records that every layer shares. Nothing here imports from the rest of `attn`."""
