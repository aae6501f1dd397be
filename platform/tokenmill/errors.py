"""Errors that reach the user as a message, without a traceback."""

from collections.abc import Iterable, Mapping
from typing import Any


class UserError(Exception):
    """A mistake in the user's input. The message names the cause and the remedy."""


class DamagedFile(UserError):
    """A file that should have been written by a program cannot be parsed."""


class JobFailed(Exception):
    """Work in another process failed. The message carries that process's own report."""


def describe_invalid(problems: Iterable[Mapping[str, Any]]) -> str:
    """One line for a list of pydantic errors, each under its dotted key."""
    lines = []
    for problem in problems:
        key = ".".join(str(part) for part in problem["loc"])
        reason = {"extra_forbidden": "unknown key", "missing": "required"}.get(
            problem["type"], problem["msg"].removeprefix("Value error, ")
        )
        lines.append(f"{key}: {reason}" if key else reason)
    return "; ".join(lines)
