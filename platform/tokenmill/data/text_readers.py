"""Reads text files and JSON files, a little at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from pydantic_core import from_json

from tokenmill.data.decoding import NOT_TEXT, TextFile, undecoded_at
from tokenmill.data.pieces import Piece
from tokenmill.data.records import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    Passage,
    Place,
    Record,
    Unreadable,
)
from tokenmill.errors import UserError

PASSAGE_CHARACTERS = 4 << 20
# Where a piece may end. A long document is cut before a space, which changes no token.
_SEPARATORS = {
    "file": re.compile(rb"\S(?= )"),
    "paragraph": re.compile(rb"\n\r?\n"),
    "line": re.compile(rb"\n"),
}
_BLOCK_CHARACTERS = 1 << 16
_SPACE = re.compile(r"\s*")


def read_plain(piece: Piece, source: TextFile, split: str) -> Iterator[Record]:
    source.start()
    if not (opened := _open(piece, source, _SEPARATORS[split])):
        return
    stream, place, is_last = opened
    with stream:
        if split == "file":
            passages = _sections(stream, not place.offset, is_last)
        elif split == "line":
            passages = ((n, Passage(line.removesuffix("\n"))) for n, line in _lines(stream, place))
        else:
            passages = _paragraphs(_lines(stream, place))
        for number, passage in passages:
            if (at := undecoded_at(passage.text)) is None:
                yield Record(place, number, passage)
            else:
                yield Record(place, number + passage.text.count("\n", 0, at), Unreadable(NOT_TEXT))


def read_json(piece: Piece, source: TextFile) -> Iterator[Record]:
    """Lines or an array, whichever it holds: the suffixes are often swapped."""
    start = source.start().lstrip()
    line, _, rest = start.partition("\n")
    named_lines = ".jsonl" in piece.file.name.lower() or ".ndjson" in piece.file.name.lower()
    is_one_of_many = line.rstrip()[-1:] == {"[": "]", "{": "}"}.get(line[:1]) and rest.strip()
    if not is_one_of_many and (line.startswith("[") or line.rstrip() == "{" or not named_lines):
        if not piece.start:
            with source.open() as stream:
                yield from _json_values(stream, source.place("row"))
    elif opened := _open(piece, source, _SEPARATORS["line"]):
        stream, place, _ = opened
        with stream:
            for number, line in _lines(stream, place):
                yield Record(place, number, _json_line(line))


def _open(
    piece: Piece, source: TextFile, separator: re.Pattern[bytes]
) -> tuple[TextIO, Place, bool] | None:
    """The piece's text, its place and whether it ends the file. None if it has no rows."""
    if piece.end - piece.start == piece.size or not source.has_byte_newlines:
        return None if piece.start else (source.open(), source.place("line"), True)
    start, end = piece.between(separator)
    if start == end:
        return None
    return source.open_range(start, end), source.place("line", start), end == piece.size


def _lines(stream: TextIO, place: Place) -> Iterator[tuple[int, str]]:
    """Those that are not blank."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS), ""), start=1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise UserError(f"{place.name(number)}: {TOO_LONG}")
        if not line.isspace():
            yield number, line


def _sections(stream: TextIO, is_first: bool, is_last: bool) -> Iterator[tuple[int, Passage]]:
    number, text = 1, stream.read(PASSAGE_CHARACTERS)
    while len(following := stream.read(PASSAGE_CHARACTERS)) == PASSAGE_CHARACTERS:
        end = len(text.rpartition(" ")[0].rstrip()) or len(text)
        yield number, Passage(text[:end], is_first, False)
        number, text, is_first = number + text.count("\n", 0, end), text[end:] + following, False
    yield number, Passage(text + following, is_first, is_last)


def _paragraphs(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Passage]]:
    held: list[str] = []
    first = size = 0
    is_first = True
    for number, line in itertools.chain(lines, [(-1, "")]):
        ended = number != first + len(held)
        if held and (ended or size > PASSAGE_CHARACTERS):
            text = "".join(held)
            yield first, Passage(text.removesuffix("\n") if ended else text, is_first, ended)
            held, is_first = [], ended
        if not held:
            first, size = number, 0
        held.append(line)
        size += len(line)


def _json_line(line: str) -> Any:
    if undecoded_at(line) is not None:
        return Unreadable(NOT_TEXT)
    try:
        # Files that were joined with `cat` have a byte-order mark at each seam.
        return from_json(line.removeprefix("\ufeff"), cache_strings="keys")
    except ValueError as error:
        problem = re.sub(r"at line \d+ column", "at column", str(error))
        return Unreadable(f"invalid JSON: {problem}. Each line must be one JSON object")


def _json_values(stream: TextIO, place: Place) -> Iterator[Record]:
    """The items of top-level arrays, and any other top-level values."""
    decoder, text, at = json.JSONDecoder(), "", 0
    lines_before, number, in_array, after_item = 0, 1, False, False

    def read_more() -> bool:
        nonlocal text, at, lines_before
        if len(text) - at > MAX_ROW_CHARACTERS:
            return False
        if more := stream.read(max(len(text) - at, _BLOCK_CHARACTERS)):
            lines_before += text.count("\n", 0, at)
            text, at = text[at:] + more, 0
        return bool(more)

    def invalid(reason: str, position: int) -> UserError:
        line = lines_before + text.count("\n", 0, position) + 1
        hint = f", or {TOO_LONG}" if len(text) - at > MAX_ROW_CHARACTERS else ""
        return UserError(f"{place.name(number)} (line {line}): invalid JSON: {reason}{hint}")

    while True:
        at = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        if at == len(text):
            if read_more():
                continue
            if in_array:
                raise invalid("the file ends before its array does", at)
            return
        if text[at] == ("]" if in_array else "["):
            at, in_array, after_item = at + 1, not in_array, False
        elif after_item:
            if text[at] != ",":
                raise invalid("a comma is missing", at)
            at, after_item = at + 1, False
        else:
            try:
                value, at = decoder.raw_decode(text, at)
            except RecursionError:
                raise invalid("it is nested too deeply", at) from None
            except ValueError as error:
                if read_more():
                    continue
                raise invalid(
                    getattr(error, "msg", str(error)), getattr(error, "pos", at)
                ) from None
            yield Record(place, number, value)
            number, after_item = number + 1, in_array
