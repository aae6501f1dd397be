"""Shares inputs out as work, from their names and sizes alone, never by the number of workers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from tokenmill.data.formats import Format
from tokenmill.data.sources import Source
from tokenmill.storage import Location

MIN_BUNDLE_BYTES, MAX_BUNDLE_BYTES = 4 << 20, 64 << 20
_OPENING_BYTES = 1024  # what opening a file costs, as bytes of reading
_BLOCK_BYTES = 1 << 16


@dataclass(frozen=True, slots=True)
class Piece:
    """The rows that begin within some bytes of a file.

    If the file turns out to be one that cannot be entered midway, its first piece has all of them.
    """

    file: Location
    size: int
    start: int
    end: int

    @staticmethod
    def whole(source: Source) -> "Piece":
        return Piece(source.location, source.size, 0, source.size)

    @property
    def weight(self) -> int:
        return text_size(self.file, self.end - self.start)

    def between(self, separator: re.Pattern[bytes]) -> tuple[int, int]:
        """Its ends, each moved to just after the next separator, as its neighbours move them."""
        with self.file.open() as file:
            start = _after(separator, file, self.start, self.end) if self.start else 0
            if start is None:
                return self.end, self.end
            return start, _after(separator, file, self.end, self.size) or self.size


@dataclass(frozen=True)
class Bundle:
    """One task's work."""

    index: int
    pieces: list[Piece]

    @property
    def weight(self) -> int:
        return sum(piece.weight + _OPENING_BYTES for piece in self.pieces)


def text_size(file: Location, size: int) -> int:
    """A guess, for what is compressed."""
    form = Format.of(file.path)
    return size * (4 if form.compression else 2 if form.layout == "parquet" else 1)


def corpus_size(sources: Sequence[Source]) -> int:
    return sum(text_size(source.location, source.size) for source in sources)


def cut(source: Source, weight: int) -> Iterator[Piece]:
    """Into even pieces of about that weight."""
    form, size = Format.of(source.location.path), source.size
    can_enter = not form.compression and form.layout in ("text", "json", "parquet")
    count = max(text_size(source.location, size) // weight, 1) if can_enter else 1
    for number in range(count):
        yield Piece(source.location, size, number * size // count, (number + 1) * size // count)


def plan_bundles(sources: Sequence[Source]) -> list[Bundle]:
    target = min(max(corpus_size(sources) // 16, MIN_BUNDLE_BYTES), MAX_BUNDLE_BYTES)
    bundles: list[Bundle] = []
    room = 0
    for source in sources:
        for piece in cut(source, target):
            if room <= 0:
                bundles.append(Bundle(len(bundles), []))
                room = target
            bundles[-1].pieces.append(piece)
            room -= piece.weight + _OPENING_BYTES
    return bundles


def _after(separator: re.Pattern[bytes], file: pa.NativeFile, start: int, end: int) -> int | None:
    """Where the first separator that begins in that range ends. None is longer than three bytes."""
    for at in range(start, end, _BLOCK_BYTES):
        length = min(_BLOCK_BYTES, end - at)
        match = separator.search(file.read_at(length + 2, at))
        if match and match.start() < length:
            return at + match.end()
    return None
