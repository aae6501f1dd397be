"""Scores a model on files of tasks, and compares two models."""
