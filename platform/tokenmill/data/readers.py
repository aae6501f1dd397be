"""Reads any of users' files as records."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from tokenmill.data.decoding import NOT_TEXT, TextFile
from tokenmill.data.fields import known_names, plain_name
from tokenmill.data.formats import Format
from tokenmill.data.options import ReadOptions
from tokenmill.data.pieces import Piece
from tokenmill.data.records import Record, Unreadable
from tokenmill.data.table_readers import read_arrow, read_delimited, read_parquet
from tokenmill.data.text_readers import read_json, read_plain
from tokenmill.errors import UserError


def read_records(piece: Piece, options: ReadOptions, any_fields: bool = False) -> Iterator[Record]:
    """A file so damaged that its later rows cannot be found is an error, not a bad row."""
    try:
        if options.rows is None:
            yield from _records(piece, options, any_fields)
            return
        for place, number, value in _records(piece, options, any_fields):
            rows = nested_rows(value, options.rows) if isinstance(value, dict) else [value]
            yield from (Record(place, number, row) for row in rows)
    except UnicodeError:
        raise UserError(f"{piece.file}: {NOT_TEXT}") from None
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{piece.file} cannot be read: {error}") from None


def _records(piece: Piece, options: ReadOptions, any_fields: bool) -> Iterator[Record]:
    known = known_names(options)
    match Format.of(piece.file.path).layout:
        case "parquet":
            return read_parquet(piece, known, any_fields)
        case "arrow":
            return read_arrow(piece.file, known, any_fields)
        case "table":
            return read_delimited(TextFile.of(piece.file, options.encoding), known, any_fields)
        case "json":
            return read_json(piece, TextFile.of(piece.file, options.encoding))
        case "text":
            return read_plain(piece, TextFile.of(piece.file, options.encoding), options.split)


def nested_rows(row: dict[str, Any], path: str) -> Iterator[Any]:
    """The rows at a dotted path. Each also has the fields of those around it."""
    step, _, rest = path.partition(".")
    key = next((key for key in row if plain_name(key) == plain_name(step)), None)
    if key is None or not row[key]:
        yield Unreadable(f"it has no rows under `{step}`. Its fields are {', '.join(row)}")
        return
    around = {name: value for name, value in row.items() if name != key}
    for inner in row[key] if isinstance(row[key], list) else [row[key]]:
        inner = around | (inner if isinstance(inner, dict) else {key: inner})
        yield from nested_rows(inner, rest) if rest else [inner]
