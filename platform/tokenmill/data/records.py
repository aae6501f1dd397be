"""What readers yield: values that know where in a file they stand."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenmill.storage import Location

MAX_ROW_CHARACTERS = 256 << 20
TOO_LONG = "one row has over 256 Mi characters: save the file as JSON Lines, with smaller rows"


@dataclass(frozen=True, slots=True)
class Place:
    file: Location
    unit: str  # line or row
    offset: int = 0  # the byte from which a piece counts its lines
    remark: str = ""  # for the report, on how the file was read

    def name(self, number: int) -> str:
        """This reads the file up to `offset`, so it is only for what is shown."""
        return f"{self.file}, {self.unit} {_lines_before(self.file, self.offset) + number}"


class Passage(NamedTuple):
    """A text. A very long one comes as several."""

    text: str
    first: bool = True
    last: bool = True


class Unreadable(NamedTuple):
    reason: str


class LeftOut(NamedTuple):
    """A line of a table that holds no row."""

    counted_as: str


class Record(NamedTuple):
    place: Place
    number: int
    value: Any  # one of the three above, or a row as it was parsed


@dataclass(frozen=True)
class Problem:
    place: Place
    number: int
    reason: str

    def __str__(self) -> str:
        return f"{self.place.name(self.number)}: {self.reason}"


class BadRow(Exception):
    """The reason. Whoever knows the row's place adds it."""


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | Sequence) and not isinstance(value, bytes):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


@functools.lru_cache(1)
def _lines_before(file: Location, offset: int) -> int:
    if not offset:
        return 0
    with file.open() as opened:
        stream = opened.get_stream(0, offset)
        return sum(block.count(b"\n") for block in iter(lambda: stream.read(1 << 22), b""))
