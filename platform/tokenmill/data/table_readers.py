"""Reads CSV, TSV, Parquet and Arrow files, a little at a time."""

import contextlib
import csv
import io
import itertools
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple

import pyarrow as pa

from tokenmill.data.decoding import TextFile, open_bytes
from tokenmill.data.fields import plain_name
from tokenmill.data.formats import Format
from tokenmill.data.pieces import Piece
from tokenmill.data.records import MAX_ROW_CHARACTERS, LeftOut, Place, Record, Unreadable
from tokenmill.errors import UserError
from tokenmill.storage import Location

_HEADER_LINES = 30
_BATCH_ROWS = 256
_NO_DELIMITER = "\uffff"
_TITLE, _EMPTY = LeftOut("title_lines"), LeftOut("empty_documents")


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    names: list[str]


def read_delimited(source: TextFile, known: Set[str], any_fields: bool) -> Iterator[Record]:
    """`known` are the field names by which to tell the header from a title above it."""
    place, start = source.place("line"), source.start()
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    if not (header := _find_header(start, known)):
        return
    names = [name.strip() for name in header.names]
    if not any_fields and known.isdisjoint(map(plain_name, names)):
        raise UserError(
            f"{source.file} has no header with the usual names. Its fields are "
            f"{', '.join(names)[:400]}. If those are names, choose with --map text=FIELD, or map "
            "prompt and completion. If they are a row or a title, put a header first"
        )
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{source.file} has two columns named {twice[0]}: rename one")
    with source.open() as stream:
        for number, line in enumerate(itertools.islice(stream, header.lines_above), start=1):
            if line.strip(header.delimiter + " \n"):
                yield Record(place, number, _TITLE)
        stream.readline()
        spaced = bool(names[1:]) and all(name.startswith(" ") for name in header.names[1:])
        rows = _rows(stream, header.delimiter, _is_quoted(start, header), skipinitialspace=spaced)
        while True:
            number = header.lines_above + rows.line_num + 2
            try:
                cells = next(rows, None)
            except csv.Error as error:
                raise UserError(
                    f"{place.name(number)}: {error}. A cell with a quote in it must be "
                    "wrapped in quotes, and its own quotes doubled"
                ) from None
            if cells is None:
                return
            if "".join(cells).strip():
                yield Record(place, number, _named(cells, names))
            elif cells:
                yield Record(place, number, _EMPTY)


def _rows(lines: Iterable[str], delimiter: str, quoted: bool = True, **dialect: Any) -> Any:
    dialect = {"strict": True, "quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE} | dialect
    return csv.reader(lines, delimiter=delimiter, **dialect)


def _find_header(start: str, known: Set[str]) -> _Header | None:
    """The line with the most known names, unless a line of the same build stands above it."""
    lines = start.split("\n", _HEADER_LINES)[:_HEADER_LINES]
    # Below an open quote, a line may be part of a cell.
    end = next((n + 1 for n, line in enumerate(lines) if line.count('"') % 2), len(lines))
    candidates = [
        _Header(above, delimiter, cells)
        for above, line in enumerate(lines[:end])
        for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|")
        for cells in _rows([line], delimiter, strict=False)
        if "".join(cells).strip(",;\t| ")
    ]
    if not candidates:
        return None

    def likeness(header: _Header) -> tuple[int, int]:
        found = len(known & set(map(plain_name, header.names)))
        is_first = header.lines_above == candidates[0].lines_above
        return found, len(header.names) if found or is_first else 0

    def build(header: _Header) -> tuple[str, list[bool]]:
        """A title's later cells are empty, or begin with a space."""
        return header.delimiter, [not name[:1].strip() for name in header.names[1:]]

    best = max(candidates, key=likeness)
    # In a single column, a row such as "story" looks like a header under a title.
    if len(best.names) == 1 and (
        plain_name(best.names[0]) == "text" or not lines[best.lines_above - 1].strip()
    ):
        return best
    return next(header for header in candidates if build(header) == build(best))


def _is_quoted(start: str, header: _Header) -> bool:
    """Many programs write tab-separated files in which a quote is only a quote."""
    if header.delimiter != "\t":
        return True
    lines = io.StringIO(start).readlines()[header.lines_above :]
    if not start.endswith("\n"):  # it may have been cut there
        lines = lines[: max(len(lines) - 1, 1)]

    def misfit(quoted: bool) -> tuple[int, int]:
        widths = [len(row) for row in _rows(lines, "\t", quoted, strict=False)]
        return sum(width not in (0, len(header.names)) for width in widths), -len(widths)

    if misfit(True) != misfit(False):
        return misfit(True) < misfit(False)
    try:
        list(_rows(lines, "\t"))
    except csv.Error:
        return False
    return True


def _named(cells: list[str], names: list[str]) -> Any:
    if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
        return Unreadable(f"it has {len(cells)} cells, and the header has {len(names)}")
    if cells[0].removeprefix("\ufeff") == names[0] and cells[1:] == names[1:]:
        return _TITLE
    return dict(zip(names, cells, strict=False))


def read_parquet(piece: Piece, known: Set[str], any_fields: bool) -> Iterator[Record]:
    from pyarrow import parquet

    with _seekable(piece.file) as file:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        columns, first_row = _worth_reading(table.schema_arrow, known, any_fields), 1
        for group in range(table.num_row_groups):
            if piece.start <= group * piece.size // table.num_row_groups < piece.end:
                batches = table.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)
                yield from _batch_rows(batches, piece.file, first_row)
            first_row += table.metadata.row_group(group).num_rows


def read_arrow(location: Location, known: Set[str], any_fields: bool) -> Iterator[Record]:
    """The file format, or the stream format that `datasets` saves."""
    with _seekable(location) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            batches = reader = pa.ipc.open_stream(file)
        columns = _worth_reading(reader.schema, known, any_fields)
        yield from _batch_rows((batch.select(columns) for batch in batches), location, 1)


@contextlib.contextmanager
def _seekable(file: Location) -> Iterator[pa.NativeFile]:
    if not Format.of(file.path).compression:
        with file.open() as opened:
            yield opened
        return
    with tempfile.TemporaryFile() as unpacked, open_bytes(file) as packed:
        shutil.copyfileobj(packed, unpacked)
        yield pa.PythonFile(unpacked, "r")


def _worth_reading(schema: pa.Schema, known: Set[str], any_fields: bool) -> list[str]:
    """Not images. Nor numbers, such as embeddings, unless any field may count."""
    types = {field.name: str(field.type) for field in schema}
    names = [
        name
        for name, kind in types.items()
        if plain_name(name) in known or ("binary" not in kind and (any_fields or "string" in kind))
    ]
    return names or schema.names


def _batch_rows(batches: Iterable[pa.RecordBatch], file: Location, first: int) -> Iterator[Record]:
    place = Place(file, "row")
    rows = (
        row
        for batch in batches
        for start in range(0, len(batch), _BATCH_ROWS)
        for row in _plain_rows(batch.slice(start, _BATCH_ROWS))
    )
    return (Record(place, number, row) for number, row in enumerate(rows, start=first))


def _plain_rows(batch: pa.RecordBatch) -> list[Any]:
    rows = batch.to_pylist()
    for name in (field.name for field in batch.schema if "struct" in str(field.type)):
        for row in rows:
            row[name] = _without_nulls(row[name])
    return rows


def _without_nulls(value: Any) -> Any:
    """A struct has the keys of all rows, such as the arguments of every tool."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
