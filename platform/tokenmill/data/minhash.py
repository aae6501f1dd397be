"""Finds texts that share most of their runs of five words with an earlier one."""

from collections.abc import Sequence

import numpy as np
from numba import njit

from tokenmill.data.shingles import runs_of, scramble, words_of

HASHES = 128  # a byte of each is kept, so eight of them make a band's key
SIMILARITY = 0.8
_RUN_WORDS = 5
_COMPARED_AT_ONCE = 1 << 16
_FACTORS = np.random.RandomState(0).randint(1 << 32, size=(2, HASHES), dtype=np.uint32) | 1


def sketch(texts: Sequence[str], digests: np.ndarray) -> np.ndarray:
    """[texts, HASHES]. A text without words gets one from its digest, and so resembles no other."""
    return _sketch(*runs_of(words_of(texts), _RUN_WORDS), digests, *_FACTORS)


def near_repeats(sketches: np.ndarray) -> np.ndarray:
    """Each sketch is compared with the first that has one of its bands."""
    found = np.zeros(len(sketches), bool)
    for band in sketches.view(np.uint64).T:
        _, firsts, group = np.unique(band, return_index=True, return_inverse=True)
        earlier = firsts[group]
        suspects = np.flatnonzero((earlier != np.arange(len(band))) & ~found)
        for start in range(0, len(suspects), _COMPARED_AT_ONCE):
            some = suspects[start : start + _COMPARED_AT_ONCE]
            found[some] = (sketches[some] == sketches[earlier[some]]).mean(1) >= SIMILARITY
    return found


@njit(cache=True, nogil=True)
def _sketch(
    runs: np.ndarray, offsets: np.ndarray, digests: np.ndarray, lows: np.ndarray, highs: np.ndarray
) -> np.ndarray:
    sketches, least = np.empty((len(digests), HASHES), np.uint8), np.empty(HASHES, np.uint32)
    for text in range(len(digests)):
        least[:] = 0xFFFFFFFF
        own = runs[offsets[text] : offsets[text + 1]]
        for run in own if len(own) else digests[text : text + 1]:
            low, high = np.uint32(run), np.uint32(run >> np.uint64(32))
            for k in range(HASHES):
                least[k] = min(least[k], np.uint32(lows[k] * low + highs[k] * high))
        for k in range(HASHES):
            sketches[text, k] = scramble(np.uint64(least[k])) >> np.uint64(56)
    return sketches
