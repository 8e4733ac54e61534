"""The Triton kernels, for NVIDIA and AMD. Importing a package here does not import Triton."""
