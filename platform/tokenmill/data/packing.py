"""Cuts shards into rows of one length, each holding as many documents as fit."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.data.cache import map_shard
from tokenmill.data.shards import Shard, ShardEntry
from tokenmill.data.weaving import Example
from tokenmill.storage import Location

NO_LABEL = -100
Sample = tuple[int, int]  # a shard, and a row of those cut from it


class PackedRows(NamedTuple):
    """All are [rows, length]."""

    tokens: np.ndarray
    positions: np.ndarray  # 0 wherever a document starts, which is what bounds attention
    labels: np.ndarray  # the next token, or NO_LABEL
    present: np.ndarray  # False at padding


class PackedText:
    """Every token but a document's first is a label once. A shard's last row is padded."""

    def __init__(
        self,
        shards: Sequence[tuple[Location, ShardEntry]],
        length: int,
        kept_open: int,
        cache_gb: float,
        whole_rows: int = 0,
    ) -> None:
        """With `whole_rows`, a sample is that many of a shard's own rows instead."""
        self._shards, self._length, self._cache_gb = shards, length, cache_gb
        self._whole_rows = whole_rows
        self.samples_per_shard = [
            shard.rows // whole_rows if whole_rows else -(-(shard.tokens - 1) // length)
            for _, shard in shards
        ]
        self._shard = functools.lru_cache(kept_open)(self._open)

    def examples(self, sample: Sample) -> list[Example]:
        """A chat, or the two of a pair. One that is too long loses its end."""
        shard, first = self._shard(sample[0]), sample[1] * self._whole_rows
        bounds = itertools.pairwise(shard.offsets[first : first + self._whole_rows + 1].tolist())
        spans = ((start, min(end, start + self._length)) for start, end in bounds)
        return [
            Example(shard.ids[a:b].astype(np.int64), shard.loss_mask(a, b)).trimmed()
            for a, b in spans
        ]

    def lengths(self, shard: int) -> np.ndarray:
        """Of its whole samples."""
        return np.diff(self._shard(shard).offsets[:: self._whole_rows])

    def rows(self, samples: Sequence[Sample], at_least: int = 0) -> PackedRows:
        """A row for each sample, then rows of padding up to `at_least`."""
        shape = max(len(samples), at_least), self._length + 1
        ids, counts = np.zeros(shape, np.int64), np.zeros((shape[0], 1), np.int64)
        begins, learned = np.zeros(shape, bool), np.ones(shape, bool)
        for row, (index, sample) in enumerate(samples):
            shard, start = self._shard(index), sample * self._length
            end = min(start + shape[1], len(shard.ids))
            ids[row, : end - start], counts[row] = shard.ids[start:end], end - start - 1
            first, last = shard.offsets.searchsorted((start, end))
            if last > first:
                begins[row, shard.offsets[first:last] - start] = True
            if shard.mask_bits is not None:
                learned[row, : end - start] = shard.loss_mask(start, end)

        columns = np.arange(self._length)
        present = columns < counts
        positions = columns - np.maximum.accumulate(columns * begins[:, :-1], axis=1)
        labels = np.where(present & learned[:, 1:] & ~begins[:, 1:], ids[:, 1:], NO_LABEL)
        return PackedRows(ids[:, :-1] * present, positions * present, labels, present)

    def _open(self, index: int) -> Shard:
        folder, entry = self._shards[index]
        return Shard.of(map_shard(folder / entry.file, self._cache_gb))
