"""Speed and memory of `attn` beside its peers. See docs/benchmarks.md."""
