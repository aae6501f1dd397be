"""Reads the fields of an evaluation row, under any of their usual names."""

import contextlib
from typing import Any

from pydantic_core import from_json

from tokenmill.data.records import BadRow

Fields = dict[str, Any]  # by plain name, without nulls and empty cells


def first_of(fields: Fields, *names: str, default: Any = ...) -> Any:
    value = next((fields[name] for name in names if name in fields), default)
    if value is ...:
        raise BadRow(f"it has no {' or '.join(names[:3])}. Its fields are {', '.join(fields)}")
    return value


def nested(value: Any) -> Any:
    """A table's cell can hold a list or an object only as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return from_json(value)
    return value


def as_text(value: Any, name: str) -> str:
    if isinstance(value, dict | list):
        raise BadRow(f"its {name} is not text, but {str(value)[:40]}")
    return str(value)


def as_texts(value: Any, name: str) -> list[str]:
    value = nested(value)
    return [as_text(item, name) for item in (value if isinstance(value, list) else [value])]


def as_truth(value: Any, name: str) -> bool:
    words = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
    if (word := str(value).strip().lower()) not in words:
        raise BadRow(f"its {name} is {str(value)[:40]}, not true or false")
    return words[word]
