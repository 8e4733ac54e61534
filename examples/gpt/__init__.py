"""A small byte-level GPT: its text, its model and its training loop."""
