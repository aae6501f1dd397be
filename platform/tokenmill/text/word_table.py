"""A table from words to their tokens, with no Python object for each."""

from collections.abc import Callable

import numpy as np
from numba import njit

MAX_WORDS, MAX_LETTERS = 1 << 20, 16 << 20
_CHUNK_WORDS = 1 << 18
_PADDING = np.zeros(8, np.uint8)
_ODD = np.uint64(0x9E3779B97F4A7C15)
# Given words end to end and their offsets, gives their ids end to end and the offsets of those.
EncodeWords = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class WordTable:
    """When it is full, it starts again."""

    def __init__(self, encode_new: EncodeWords) -> None:
        self._encode_new = encode_new
        self._clear(0)

    def encode(self, data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the words at those offsets in `data`, and how many each word has."""
        data = _by_eights(np.concatenate([data, _PADDING]))
        starts = range(0, max(len(offsets) - 1, 1), _CHUNK_WORDS)
        chunks = [self._encode_chunk(data, offsets[at : at + _CHUNK_WORDS + 1]) for at in starts]
        ids, counts = map(np.concatenate, zip(*chunks, strict=True))
        return ids, counts

    def _clear(self, letters: int) -> None:
        self._count, self._slots = 0, np.zeros((2 * MAX_WORDS, 2), np.uint64)  # a key, and a number
        self._letters = np.empty(max(letters, MAX_LETTERS) + len(_PADDING), np.uint8)
        self._ids = np.empty(0, np.uint32)
        self._starts = np.zeros((MAX_WORDS + 1, 2), np.uint32)  # in the letters, and in the ids

    def _encode_chunk(self, data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = int(offsets[-1] - offsets[0])
        room = len(self._letters) - len(_PADDING) - int(self._starts[self._count, 0])
        if self._count + len(offsets) > MAX_WORDS or size > room:
            self._clear(size)
        known, eights = self._count, _by_eights(self._letters)
        words, self._count = _find(data, offsets, self._slots, eights, self._starts, known)
        if self._count > known:
            new = self._starts[known : self._count + 1]
            first_letter, first_id = new[0].tolist()
            letters = self._letters[first_letter : new[-1, 0]]
            ids, id_offsets = self._encode_new(letters, new[:, 0].astype(np.int64) - first_letter)
            new[:, 1] = first_id + id_offsets
            if new[-1, 1] > len(self._ids):
                spare = np.empty(first_id + len(ids), np.uint32)
                self._ids = np.concatenate([self._ids[:first_id], ids, spare])
            self._ids[first_id : first_id + len(ids)] = ids
        return _gather(words, self._starts, self._ids)


def _by_eights(padded: np.ndarray) -> np.ndarray:
    """The eight bytes from each offset, as one number."""
    return np.ndarray(len(padded) - 7, "<u8", padded, strides=[1])


@njit(cache=True, inline="always")
def _block(eights: np.ndarray, at: int, end: int) -> np.uint64:
    """Up to eight bytes, of those before `end`."""
    return eights[np.uint64(at)] << np.uint64(8 * max(at + 8 - end, 0))


@njit(cache=True, nogil=True)
def _keys(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """A word of up to seven bytes is its own key. The lowest byte is the length, up to 8."""
    keys = np.empty(len(offsets) - 1, np.uint64)
    for place in range(len(keys)):
        start, end = offsets[place], offsets[place + 1]
        key = _block(data, start, end)
        for at in range(start + 8, end, 8):
            key = (key ^ (key >> np.uint64(29))) * _ODD + _block(data, at, end)
        if end - start >= 8:
            key = (key ^ (key >> np.uint64(29))) << np.uint64(8)
        keys[place] = key | np.uint64(min(end - start, 8))
    return keys


@njit(cache=True, nogil=True)
def _find(
    data: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
    letters: np.ndarray,
    starts: np.ndarray,
    count: int,
) -> tuple[np.ndarray, int]:
    """Each word's number, and the new count."""
    keys, words, mask = _keys(data, offsets), np.empty(len(offsets) - 1, np.uint32), len(slots) - 1
    for place, key in enumerate(keys):
        start, length = offsets[place], offsets[place + 1] - offsets[place]
        slot = np.int64(((key ^ (key >> np.uint64(32))) * _ODD) >> np.uint64(40)) & mask
        while slots[slot, 0]:
            same = slots[slot, 0] == key
            if same and length >= 8:
                own, end = (
                    np.int64(starts[slots[slot, 1], 0]),
                    np.int64(starts[np.int64(slots[slot, 1]) + 1, 0]),
                )
                same = end - own == length
                for at in range(0, length * same, 8):
                    same &= _block(letters, own + at, end) == _block(
                        data, start + at, start + length
                    )
            if same:
                break
            slot = (slot + 1) & mask
        if not slots[slot, 0]:
            own = np.int64(starts[count, 0])
            for at in range(0, length, 8):
                letters[own + at] = data[start + at]
            slots[slot, 0], slots[slot, 1], starts[count + 1, 0] = key, count, own + length
            count += 1
        words[place] = slots[slot, 1]
    return words, count


@njit(cache=True, nogil=True)
def _gather(
    words: np.ndarray, starts: np.ndarray, ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    counts = np.empty(len(words), np.int64)
    for place, word in enumerate(words):
        counts[place] = starts[word + 1, 1] - starts[word, 1]
    gathered, filled = np.empty(counts.sum(), np.uint32), 0
    for word in words:
        for at in range(starts[word, 1], starts[word + 1, 1]):
            gathered[filled] = ids[at]
            filled += 1
    return gathered, counts
