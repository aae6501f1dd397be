"""Hashes runs of words. Letter case, spacing and punctuation do not count."""

import functools
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit

_GAP, _LETTER, _WORD = range(3)
# Scripts that are written without spaces: Thai to Burmese, Khmer, kana, and Han.
_UNSPACED = [(0xE00, 0x10A0), (0x1780, 0x1800), (0x3040, 0xA000), (0xF900, 0xFB00)]
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Hashes(NamedTuple):
    values: np.ndarray
    offsets: np.ndarray  # where each text's begin, and where the last one's end


def words_of(texts: Sequence[str]) -> Hashes:
    folded = [text.casefold() for text in texts]
    points = np.frombuffer("".join(folded).encode("utf-32-le", "surrogatepass"), np.uint32)
    return Hashes(*_hash_words(points, np.cumsum([0, *map(len, folded)]), _classes()))


def runs_of(words: Hashes, length: int) -> Hashes:
    """A text with fewer words than that, but some, has one run of them all."""
    return Hashes(*_hash_runs(*words, length))


@functools.cache
def _classes() -> np.ndarray:
    classes = np.array([unicodedata.category(chr(c))[0] in "LMN" for c in range(1 << 16)], np.uint8)
    for start, end in _UNSPACED:
        classes[start:end] *= _WORD
    return classes


@njit(cache=True, inline="always")
def scramble(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(32))) * _ODD
    return (value ^ (value >> np.uint64(29))) * _ODD


@njit(cache=True, nogil=True)
def _hash_words(
    points: np.ndarray, bounds: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    words, offsets = np.empty(len(points), np.uint64), np.zeros(len(bounds), np.int64)
    count = 0
    for text in range(len(bounds) - 1):
        before, word = _GAP, np.uint64(0)
        for point in points[bounds[text] : bounds[text + 1]]:
            kind = classes[point] if point < len(classes) else _WORD
            if kind != _GAP:
                if kind == _WORD or before != _LETTER:
                    count, word = count + 1, np.uint64(0)
                word = scramble(word + np.uint64(point))
                words[count - 1] = word
            before = kind
        offsets[text + 1] = count
    return words[:count], offsets


@njit(cache=True, nogil=True)
def _hash_runs(words: np.ndarray, bounds: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    runs, offsets = np.empty(len(words), np.uint64), np.zeros(len(bounds), np.int64)
    count, leaving = 0, np.uint64(1)
    for _ in range(length):
        leaving *= _ODD
    for text in range(len(bounds) - 1):
        start, end, run = bounds[text], bounds[text + 1], np.uint64(0)
        for at in range(start, end):
            run = run * _ODD + words[at]
            if at - start >= length:
                run -= words[at - length] * leaving
            if at - start >= length - 1 or at == end - 1:
                runs[count] = scramble(run)
                count += 1
        offsets[text + 1] = count
    return runs[:count], offsets
