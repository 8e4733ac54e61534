"""Compiles CUDA C++ at run time, keeps the result on disk, and launches it through the driver."""
