"""Leaf operations, the only code that differs between devices."""
