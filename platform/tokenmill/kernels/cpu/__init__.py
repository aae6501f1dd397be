"""Vectorised numba kernels, recorded once and replayed by a team of threads."""
