"""Errors that reach the user as a message, without a traceback."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_PLAIN_WORDS = {
    "extra_forbidden": "unknown key",
    "unexpected_keyword_argument": "unknown key",
    "missing": "required",
}


class UserError(Exception):
    """A mistake in the user's input. The message names the cause and the remedy."""


class DamagedFile(UserError):
    """A file that should have been written by a program cannot be parsed."""


class TooLittleMemory(UserError):
    """A model and its cache do not fit."""


class InUse(UserError):
    def __init__(self, folder: object) -> None:
        super().__init__(
            f"the inputs or settings of {folder} have changed, and the run's checkpoints need it "
            "as it is. Choose a new run.dir, or go on with the old data through `tokenmill train`"
        )


class JobFailed(Exception):
    """Work in another process failed. The message carries that process's own report."""


def describe_invalid(problems: Iterable[Mapping[str, Any]]) -> str:
    """One line for a list of pydantic errors, each under its dotted key."""
    lines = []
    for problem in problems:
        key = ".".join(str(part) for part in problem["loc"])
        reason = _PLAIN_WORDS.get(problem["type"], problem["msg"].removeprefix("Value error, "))
        lines.append(f"{key}: {reason}" if key else reason)
    return "; ".join(lines)


def checked(model: Callable[..., T], /, **values: Any) -> T:
    """A pydantic model of values that the user gave."""
    from pydantic import ValidationError

    try:
        return model(**values)
    except ValidationError as error:
        raise UserError(describe_invalid(error.errors())) from None
