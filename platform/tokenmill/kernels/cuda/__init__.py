"""The engine's kernels on a GPU, in Triton."""
