"""Finds documents that quote an evaluation file."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill.data.options import ReadOptions
from tokenmill.data.pieces import Piece, corpus_size
from tokenmill.data.readers import read_records
from tokenmill.data.records import Unreadable, strings_in
from tokenmill.data.shingles import runs_of, words_of
from tokenmill.data.sources import Source
from tokenmill.errors import UserError

RUN_WORDS, SHORT_RUN_WORDS = 13, 8
MAX_EVALUATION_BYTES = 1 << 30
_SIEVE_BITS = 24


@dataclass(frozen=True)
class Overlap:
    runs: np.ndarray  # sorted hashes

    @staticmethod
    def of(sources: Sequence[Source], encoding: str | None) -> "Overlap":
        if corpus_size(sources) > MAX_EVALUATION_BYTES:
            raise UserError("the files of --exclude-overlap are over the limit of 1 GiB")
        runs = []
        for source in sources:
            strings = _strings(source, encoding)
            own: list[np.ndarray] = []
            while batch := list(itertools.islice(strings, 4096)):
                own += quotable_runs(batch)
            if not any(map(len, own)):
                raise UserError(
                    f"{source.location} has no text of {SHORT_RUN_WORDS} words or more, so nothing "
                    "could overlap it: leave it out of --exclude-overlap"
                )
            runs += own
        return Overlap(np.unique(np.concatenate(runs)))

    def found_in(self, texts: Sequence[str]) -> np.ndarray:
        found = np.zeros(len(texts), bool)
        for numbers, _ in self.matches(texts):
            found[numbers] = True
        return found

    def matches(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each length of run: the numbers of the texts that hold one of ours, and which."""
        words = words_of(texts)
        for length in (RUN_WORDS, SHORT_RUN_WORDS):
            runs, offsets = runs_of(words, length)
            maybe = np.flatnonzero(self._sieve[runs >> (64 - _SIEVE_BITS)])
            nearest = self.runs.take(self.runs.searchsorted(runs[maybe]), mode="clip")
            places = maybe[nearest == runs[maybe]]
            yield offsets.searchsorted(places, "right") - 1, runs[places]

    @functools.cached_property
    def _sieve(self) -> np.ndarray:
        """It spares most runs the search."""
        sieve = np.zeros(1 << _SIEVE_BITS, bool)
        sieve[self.runs >> (64 - _SIEVE_BITS)] = True
        return sieve


def _strings(source: Source, encoding: str | None) -> Iterator[str]:
    """Of every field, so that an evaluation file may have any shape."""
    options = ReadOptions(split="paragraph", encoding=encoding)
    for place, number, value in read_records(Piece.whole(source), options, any_fields=True):
        if isinstance(value, Unreadable):
            raise UserError(f"{place.name(number)}: {value.reason}")
        yield from strings_in(value)


def quotable_runs(strings: Sequence[str]) -> Iterator[np.ndarray]:
    words = words_of(strings)
    counts = np.diff(words.offsets)
    is_long = counts >= RUN_WORDS
    is_short = (counts >= SHORT_RUN_WORDS) & ~is_long
    for length, chosen in ((RUN_WORDS, is_long), (SHORT_RUN_WORDS, is_short)):
        runs, offsets = runs_of(words, length)
        yield runs[chosen.repeat(np.diff(offsets))]
