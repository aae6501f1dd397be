"""Which sample comes when: a pure function of the seed, the data and the sample's number."""

import bisect
import functools
import hashlib
from collections.abc import Sequence

import numpy as np

WINDOW_SHARDS = 32


class SampleOrder:
    """Each epoch permutes the shards, then the samples within each window of shards."""

    def __init__(self, samples_per_shard: Sequence[int], seed: int, data_fingerprint: str) -> None:
        self._counts = np.array(samples_per_shard, np.int64)
        self._key = f"{seed}/{data_fingerprint}"
        self.epoch_length = int(self._counts.sum())
        # Two of each, for a batch that spans a boundary.
        self._epoch = functools.lru_cache(2)(self._plan_epoch)
        self._permutation = functools.lru_cache(2)(self._permute)

    def __getitem__(self, number: int) -> tuple[int, int]:
        """(shard, sample within it)."""
        epoch, place = divmod(number, self.epoch_length)
        shards, starts = self._epoch(epoch)
        first = _interval(starts, place) // WINDOW_SHARDS * WINDOW_SHARDS
        begin, end = starts[first], starts[min(first + WINDOW_SHARDS, len(shards))]
        place = begin + int(self._permutation(end - begin, epoch, first)[place - begin])
        slot = _interval(starts, place)
        return int(shards[slot]), place - starts[slot]

    def _plan_epoch(self, epoch: int) -> tuple[np.ndarray, list[int]]:
        shards = self._permute(len(self._counts), epoch)
        return shards, [0, *self._counts[shards].cumsum().tolist()]

    def _permute(self, length: int, *path: int) -> np.ndarray:
        digest = hashlib.sha256(f"{self._key}/{path}".encode()).digest()
        # The one generator whose stream NumPy promises never to change.
        return np.random.RandomState(np.frombuffer(digest, "<u4")).permutation(length)


def counts_before(weights: Sequence[int], number: int) -> list[int]:
    """How many of a mixture's first samples each source gives. Each takes its share, as evenly
    spaced as can be, of those that the sources before it left."""
    counts, rest = [], sum(weights)
    for weight in weights:
        counts.append((2 * number * weight + rest) // (2 * rest))
        number, rest = number - counts[-1], rest - weight
    return counts


def source_of(weights: Sequence[int], number: int) -> tuple[int, int]:
    """(source, how many samples it has given before this one)."""
    if len(weights) == 1:
        return 0, number
    pairs = zip(counts_before(weights, number), counts_before(weights, number + 1), strict=True)
    return next((source, count) for source, (count, after) in enumerate(pairs) if after > count)


def _interval(starts: list[int], place: int) -> int:
    return bisect.bisect_right(starts, place) - 1
