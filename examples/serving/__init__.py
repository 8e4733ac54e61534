"""A small inference server for Llama models, on `attn.cache`."""
