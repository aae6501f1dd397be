"""Cuts shards into rows of one length, each holding as many documents as fit."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.data.order import WINDOW_SHARDS
from tokenmill.data.shards import Shard, ShardEntry
from tokenmill.storage import Location

NO_LABEL = -100


class PackedRows(NamedTuple):
    """All are [rows, length]."""

    tokens: np.ndarray
    positions: np.ndarray  # 0 wherever a document starts, which is what bounds attention
    labels: np.ndarray  # the next token, or NO_LABEL
    present: np.ndarray  # False at padding


class PackedText:
    """Every token but a document's first is a label once. A shard's last row is padded."""

    def __init__(self, folder: Location, shards: Sequence[ShardEntry], length: int) -> None:
        self.length = length
        self.samples_per_shard = [-(-(shard.tokens - 1) // length) for shard in shards]
        self._shard = functools.lru_cache(WINDOW_SHARDS)(
            lambda index: Shard.open(folder / shards[index].file)
        )

    def spread(self, at_most: int) -> list[tuple[int, int]]:
        """Samples spaced evenly over all shards."""
        ends = np.cumsum([0, *self.samples_per_shard])
        count = min(at_most, ends[-1])
        numbers = np.arange(count) * ends[-1] // max(count, 1)
        shards = ends.searchsorted(numbers, side="right") - 1
        return list(zip(shards.tolist(), (numbers - ends[shards]).tolist(), strict=True))

    def rows(self, samples: Sequence[tuple[int, int]], at_least: int = 0) -> PackedRows:
        """A row for each (shard, sample), then rows of padding up to `at_least`."""
        shape = max(len(samples), at_least), self.length
        tokens, positions = np.zeros((2, *shape), np.int64)
        labels, present = np.full(shape, NO_LABEL), np.zeros(shape, bool)
        for row, (index, sample) in enumerate(samples):
            shard, start = self._shard(index), sample * self.length
            ids = shard.ids[start : start + self.length + 1]
            count = len(ids) - 1
            first, last = shard.offsets.searchsorted([start, start + count], side="right")
            boundaries = shard.offsets[first:last] - start

            tokens[row, :count], labels[row, :count], present[row, :count] = ids[:-1], ids[1:], True
            labels[row, boundaries - 1] = NO_LABEL
            labels[row, :count][~shard.loss_mask(start + 1, start + 1 + count)] = NO_LABEL
            edges = np.concatenate([[0], boundaries, [count]])
            positions[row, :count] = np.arange(count) - edges[:-1].repeat(np.diff(edges))
        return PackedRows(tokens, positions, labels, present)
