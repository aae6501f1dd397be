"""Benchmarks, each beside its peer. Run them from the root: python -m benchmarks.NAME."""
