"""Turns records into what is trained on: texts, chats and preference pairs."""

import functools
from collections.abc import Container, Iterator
from typing import Any

from tokenmill.data.conversations import Chat, Pair, are_strings, chat_of, pair_of, text_in
from tokenmill.data.fields import NAMES, NoShape, Shape, find_shape, plain_name
from tokenmill.data.options import Part, ReadOptions
from tokenmill.data.readers import nested_rows
from tokenmill.data.records import BadRow, Passage, Unreadable
from tokenmill.errors import UserError
from tokenmill.text.tools import said_in

PLAIN_TEXT = "text from text files"
Document = Passage | Chat | Pair


def document_text(document: Document) -> str:
    """Without system messages, which many rows share."""
    if isinstance(document, Passage):
        return document.text
    if isinstance(document, Chat):
        return "\n".join(said_in(vars(m)) for m in document.messages if m.role != "system")
    return f"{document_text(document.chosen)}\n{said_in(vars(document.rejected.messages[-1]))}"


class DocumentParser:
    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._shape = functools.lru_cache(1024)(functools.partial(find_shape, options=options))

    def parse(self, value: Any) -> tuple[Document, str]:
        """A record's document, and the description of its shape."""
        if isinstance(value, Passage):
            if self._options.kind not in (None, "text"):
                raise BadRow(f"a text file holds no {self._options.kind}")
            return value, PLAIN_TEXT
        if isinstance(value, Unreadable):
            raise BadRow(value.reason)
        row = _as_row(value)
        try:
            if None in row.values() and (field := self._null_text(row)):
                return Passage(""), f"text from {plain_name(field)}"
            shape = self.shape_of(row)
            return _document(row, shape, self._options.map), shape.description
        except (BadRow, UserError) as error:
            if _is_whole_table(row):
                raise BadRow('it holds a whole table: save that with orient="records"') from None
            remedy = f". {self._remedy(row)}" if isinstance(error, NoShape) else ""
            raise BadRow(f"{error}{remedy}") from None

    def _null_text(self, row: dict[str, Any]) -> str | None:
        """The field that would hold its text, if that is null and the row is nothing else."""
        mapped = self._options.map.get("text")
        field = mapped or next((name for name in NAMES["text"] if name in row), "")
        if row.get(field, "") is not None or self._options.kind not in (None, "text"):
            return None
        if mapped:
            return field
        try:
            other = self.shape_of(row)
        except NoShape:
            return field
        if other.kind != "text":
            return None
        choice = f"{field}, which is null, or {other.fields['text']}"
        raise BadRow(f"its text could be {choice}. Choose with --map text={field}")

    def shape_of(self, row: dict[str, Any]) -> Shape:
        return self._shape(tuple(name for name, value in row.items() if value is not None))

    def _remedy(self, row: dict[str, Any]) -> str:
        """Looks inside the row for options that would work."""
        places = [("", row), *_nested_places(row, "")]
        above = f"{self._options.rows}." if self._options.rows else ""
        for path, inner in places[1:]:
            try:
                _document(inner, self.shape_of(inner), self._options.map)
                return f"Try --rows {above}{path}"
            except (BadRow, UserError):
                continue
        path, inner = places[-1]
        texts = [
            (len(str(value)), path, name)
            for name, value in inner.items()
            if isinstance(value, str) or (value and are_strings(value))
        ]
        _, path, name = max(texts, default=(0, "", "FIELD"))
        rows = f"--rows {above}{path} " if path else ""
        return f"Try {rows}--map text={name}, or map others of prompt, completion and messages"


def _nested_places(row: dict[str, Any], above: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Paths to lists of objects, each with the first row that it would give."""
    for name, value in row.items():
        is_list = isinstance(value, list) and value and isinstance(value[0], dict)
        if (
            is_list
            and above.count(".") < 4
            and isinstance(inner := next(nested_rows(row, name)), dict)
        ):
            yield above + name, inner
            own = {key: inner[key] for key in value[0]}
            for path, deeper in _nested_places(own, f"{above}{name}."):
                yield path, {k: v for k, v in inner.items() if not isinstance(v, list)} | deeper


def _as_row(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, str | list):
        return {"text" if isinstance(value, str) else "messages": value}
    raise BadRow(f"a row must be an object, and this is {str(value)[:40]}")


def _is_whole_table(row: dict[str, Any]) -> bool:
    """As pandas writes one by default."""
    by_index = all(isinstance(column, dict) and "0" in column for column in row.values())
    return bool(row) and (by_index or {"columns", "data"} <= row.keys())


def _check_single(value: Any, part: Part, field: str) -> None:
    """Several strings may be lines, or rows, or alternatives."""
    if are_strings(value) and len(value) > 1 and part not in ("messages", "tools", "history"):
        raise BadRow(
            f"its {field} is a list. Add --map {part}={field} to join its lines, "
            f"--map {part}={field}.0 to take the first, or --rows {field} if each is a row"
        )


def _document(row: dict[str, Any], shape: Shape, mapped: Container[Part]) -> Document:
    if shape.kind == "text":
        field = shape.fields["text"]
        value = row[field] if field in row else _at_path(row, field)
        if isinstance(value, dict | list):
            if not are_strings(value):
                raise NoShape(f"its {field} is nested, not text. Its fields are {', '.join(row)}")
            if "text" not in mapped:
                _check_single(value, "text", field)
        return Passage(text_in(value, field))
    parts = {part: _at_path(row, path) for part, path in shape.fields.items()}
    for part, value in parts.items():
        if part not in mapped:
            _check_single(value, part, shape.fields[part])
    return chat_of(parts) if shape.kind == "chat" else pair_of(parts)


def _at_path(row: dict[str, Any], path: str) -> Any:
    """A field by its name, or by a path such as answers.0.text."""
    value: Any = row
    for step in [path] if path in row else path.split("."):
        if isinstance(value, list):
            value = value[int(step)] if step.isdecimal() and int(step) < len(value) else None
        elif isinstance(value, dict):
            same = (v for name, v in value.items() if plain_name(name) == plain_name(step))
            value = value[step] if step in value else next(same, None)
        else:
            value = None
    if value is None:
        raise BadRow(f"it has no {path}. Its fields are {', '.join(row)}")
    return value
