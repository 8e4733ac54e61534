"""Memory-efficient attention for PyTorch."""
