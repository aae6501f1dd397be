"""Tokenizes a corpus. Most of its words have been seen before, and those are only looked up."""

import array
import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.machine import available_cores
from tokenmill.text.splits import split_name
from tokenmill.text.tokenizer import PASSAGE_CHARACTERS, Tokenizer, word_ends

if TYPE_CHECKING:
    from tokenmill.text.word_table import WordTable

FIRST_CHARACTERS = 1 << 20  # too few to repay loading the table's compiled code
_JOINED_WORDS = 128
_BATCH_CHARACTERS = 1 << 18  # an encoding takes about a hundred bytes a token
_WIDE_SPACES = [char for char in map(chr, range(0x80, 0x3001)) if char.isspace()] + ["\u180e"]
_ENDS_WIDE_SPACE = np.zeros((256, 256), bool)  # by the last two bytes
for _space in _WIDE_SPACES:
    _ENDS_WIDE_SPACE[tuple(_space.encode()[-2:])] = True


class BulkEncoder:
    """Gives the library's ids, except that special-token strings stay text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._characters_seen = tokenizer, 0
        self._least_batch = 4 * available_cores()

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts, end to end, and how many each has."""
        self._characters_seen += sum(map(len, texts))
        if self._characters_seen < FIRST_CHARACTERS or not self.splits_known:
            ids, offsets = self._encode_each(texts)
            return ids, np.diff(offsets)
        encoded = [text.encode() for text in texts]
        data, bounds = np.frombuffer(b"".join(encoded), np.uint8), _offsets(list(map(len, encoded)))
        starts = _word_starts(data, bounds)
        ids, counts = self._table.encode(data, starts)
        return ids, np.diff(_offsets(counts)[starts.searchsorted(bounds)])

    @functools.cached_property
    def splits_known(self) -> bool:
        """Otherwise a word's tokens may depend on its neighbours."""
        described = json.loads(self.tokenizer.files["tokenizer.json"])
        return split_name(described) is not None and not any(
            re.search(r"\s", added.content) or added.lstrip or added.rstrip
            for added in self.tokenizer.backend.get_added_tokens_decoder().values()
            if not added.special
        )

    @functools.cached_property
    def _table(self) -> "WordTable":
        from tokenmill.text.word_table import WordTable

        return WordTable(self._encode_words)

    @functools.cached_property
    def token_sizes(self) -> np.ndarray:
        """In bytes. An added token that is not ASCII comes out too small."""
        pieces = self.tokenizer.backend.get_vocab()
        sizes = np.zeros(self.tokenizer.vocab_size, np.int64)
        sizes[list(pieces.values())] = list(map(len, pieces))
        return sizes

    def _encode_words(
        self, letters: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A call costs more than a word, so words are joined, and their ids parted by size."""
        # Those that begin or end a text may not part from their neighbours in the same way.
        cuts = np.ones(len(offsets), bool)
        cuts[1:-1] = ~_begins_word(letters, offsets[1:-1])
        cuts[::_JOINED_WORDS] = True
        normalizes, data = self.tokenizer.backend.normalizer is not None, letters.tobytes()
        while True:
            firsts = np.flatnonzero(cuts)
            bounds, words = offsets[firsts], np.diff(firsts)
            joined = [
                data[start:end].decode() for start, end in itertools.pairwise(bounds.tolist())
            ]
            ids, id_bounds = self._encode_each(joined)
            if cuts.all():
                return ids, id_bounds
            reached = _offsets(self.token_sizes[ids])
            # A tokenizer may drop a byte that it lacks, or normalise. Then its words go singly.
            intact = np.diff(reached[id_bounds]) == np.diff(bounds)
            if normalizes:
                intact &= [unicodedata.is_normalized("NFC", text) for text in joined]
            if (intact | (words == 1)).all():
                break
            cuts[:-1] |= (~intact).repeat(words)
        shifts = (reached[id_bounds] - bounds)[:-1].repeat(words)
        return ids, np.append(reached.searchsorted(offsets[:-1] + shifts), len(ids))

    def _encode_each(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Their ids, end to end, and the offset of each text's in those."""
        batches: list[list[str]] = [[]]
        firsts, count, size = [0], 0, 0
        for text in texts:
            for passage in self._passages(text) if len(text) > PASSAGE_CHARACTERS else (text,):
                if size > _BATCH_CHARACTERS and len(batches[-1]) >= self._least_batch:
                    batches.append([])
                    size = 0
                batches[-1].append(passage)
                count, size = count + 1, size + len(passage)
            firsts.append(count)
        encode = functools.partial(
            self.tokenizer.literal.encode_batch_fast, add_special_tokens=False
        )
        ids, ends = array.array("I"), [0]
        # The library works on the next batch while this one's ids are copied out.
        with ThreadPoolExecutor(1) as thread:
            coming = thread.submit(encode, batches[0])
            for following in [*batches[1:], []]:
                encodings, coming = coming.result(), thread.submit(encode, following)
                for encoding in encodings:
                    ids.fromlist(encoding.ids)
                    ends.append(len(ids))
        return np.frombuffer(ids, np.uint32), np.array(ends)[firsts]

    def _passages(self, text: str) -> Iterator[str]:
        """Cuts a long text, so that it encodes in parallel, only where that changes no token."""
        start, encode = 0, self.tokenizer.encode_literal
        for end in word_ends(text):
            before, after = text[end - 256 : end], text[end : end + 256]
            if encode(before).ids + encode(after).ids == encode(before + after).ids:
                yield text[start:end]
                start = end
        yield text[start:]


def _offsets(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def _begins_word(data: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Whether each is a space that follows anything but white space. None is at the start."""
    before = data[places - 1]
    begins = (data[places] == ord(" ")) & (before > ord(" "))
    wide = np.flatnonzero(before > 127)
    begins[wide] &= ~_ENDS_WIDE_SPACE[data[places[wide] - 2], before[wide]]
    return begins


def _word_starts(data: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """And each text's ends."""
    spaces = np.flatnonzero(data[1:] == ord(" ")) + 1
    is_start = np.zeros(len(data) + 1, bool)
    is_start[spaces] = _begins_word(data, spaces)
    is_start[bounds] = True
    return np.flatnonzero(is_start)
