"""Tokenizes a corpus. Most of its words have been seen before, and those are only looked up."""

import array
import itertools
import json
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tokenmill.text.splits import split_name
from tokenmill.text.tokenizer import Tokenizer, word_ends

_KNOWN_WORDS, _LONGEST_KNOWN = 1 << 18, 48
_WIDE_SPACES = [char for char in map(chr, range(0x80, 0x3001)) if char.isspace()] + ["\u180e"]
_ENDS_WIDE_SPACE = np.zeros((256, 256), bool)  # by the last two bytes
for _space in _WIDE_SPACES:
    _ENDS_WIDE_SPACE[tuple(_space.encode()[-2:])] = True


class BulkEncoder:
    """Gives the library's ids, except that special-token strings stay text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}
        described = json.loads(tokenizer.literal.to_str())
        # An added token may hold spaces, or swallow those around it.
        self._by_words = split_name(described) is not None and not any(
            " " in added["content"] or added["lstrip"] or added["rstrip"]
            for added in described["added_tokens"]
            if not added["special"]
        )

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts, end to end, and how many each has."""
        if not self._by_words:
            ids, offsets = _unpack(pa.array(self._encode_each(texts), pa.large_binary()), np.uint32)
            return ids, np.diff(offsets)
        data, bounds = _unpack(pa.array(texts, pa.large_string()), np.uint8)
        starts = _word_starts(data, bounds)
        buffers = pa.py_buffer(starts), pa.py_buffer(data)
        words = pa.LargeStringArray.from_buffers(len(starts) - 1, *buffers).dictionary_encode()
        distinct = pa.array(self._look_up(words.dictionary.to_pylist()), pa.large_binary())
        ids, offsets = _unpack(distinct.take(words.indices), np.uint32)
        return ids, np.diff(offsets[starts.searchsorted(bounds)])

    def _look_up(self, words: list[str]) -> list[bytes | None]:
        if len(self._known) > _KNOWN_WORDS:
            self._known.clear()
        found = list(map(self._known.get, words))
        new = [place for place, ids in enumerate(found) if ids is None]
        for place, ids in zip(new, self._encode_each([words[p] for p in new]), strict=True):
            found[place] = ids
            if len(words[place]) <= _LONGEST_KNOWN:
                self._known[words[place]] = ids
        return found

    def _encode_each(self, texts: Sequence[str]) -> list[bytes]:
        cut = [list(self._passages(text)) if len(text) > 1 << 15 else [text] for text in texts]
        passages = list(itertools.chain.from_iterable(cut))
        # In groups, because an encoding takes about a hundred bytes a token.
        encoded = (
            array.array("I", encoding.ids).tobytes()
            for start in range(0, len(passages), 4096)
            for encoding in self._tokenizer.literal.encode_batch_fast(
                passages[start : start + 4096], add_special_tokens=False
            )
        )
        return [b"".join(itertools.islice(encoded, len(each))) for each in cut]

    def _passages(self, text: str) -> Iterator[str]:
        """Cuts a long text, so that it encodes in parallel, only where that changes no token."""
        start, encode = 0, self._tokenizer.encode_literal
        for end in word_ends(text):
            before, after = text[end - 256 : end], text[end : end + 256]
            if encode(before).ids + encode(after).ids == encode(before + after).ids:
                yield text[start:end]
                start = end
        yield text[start:]


def _unpack(strings: pa.Array, dtype: type[np.generic]) -> tuple[np.ndarray, np.ndarray]:
    """Their contents, end to end, and the offset of each in those."""
    _, offset_buffer, data = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1) // np.dtype(dtype).itemsize
    return np.frombuffer(data, dtype, offsets[-1]), offsets


def _word_starts(data: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Each text's ends, and each space that follows anything but white space."""
    is_start = np.zeros(len(data) + 1, bool)
    is_start[1:-1] = (data[1:] == ord(" ")) & (data[:-1] > ord(" "))
    after_wide = np.flatnonzero(is_start[1:-1] & (data[:-1] > 127)) + 1
    is_start[after_wide] = ~_ENDS_WIDE_SPACE[data[after_wide - 2], data[after_wide - 1]]
    is_start[bounds] = True
    return np.flatnonzero(is_start)
