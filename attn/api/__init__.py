"""The public functions, which `attn` exports."""
