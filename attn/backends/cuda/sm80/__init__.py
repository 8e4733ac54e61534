"""The host's side of the kernels on `mma.sync`, for Ampere, Ada, consumer Blackwell and Turing."""
