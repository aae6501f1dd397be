"""The samples of one split of a mixture, by number."""

import itertools
from collections.abc import Sequence

import numpy as np

from tokenmill.data.mixture import Mixture
from tokenmill.data.order import WINDOW_SHARDS, SampleOrder, counts_before, source_of
from tokenmill.data.packing import PackedRows, PackedText, Sample
from tokenmill.data.shards import Split


class Loader:
    def __init__(self, mixture: Mixture, split: Split, length: int, seed: int = 0) -> None:
        self._weights = [one.weight for one in mixture.sets]
        shards = [[(one.folder, s) for s in one.manifest.split(split)] for one in mixture.sets]
        self._text = PackedText(
            list(itertools.chain(*shards)), length, WINDOW_SHARDS * len(shards), mixture.cache_gb
        )
        self._first_shards = list(itertools.accumulate(map(len, shards), initial=0))
        self._counts = [
            self._text.samples_per_shard[start:end]
            for start, end in itertools.pairwise(self._first_shards)
        ]
        self._orders = [
            SampleOrder(counts, seed, one.manifest.fingerprint)
            for counts, one in zip(self._counts, mixture.sets, strict=True)
        ]

    def __getitem__(self, number: int) -> Sample:
        source, own_number = source_of(self._weights, number)
        shard, sample = self._orders[source][own_number]
        return self._first_shards[source] + shard, sample

    def rows(self, samples: Sequence[Sample], at_least: int = 0) -> PackedRows:
        return self._text.rows(samples, at_least)

    def epochs(self, samples_seen: int) -> list[float]:
        """Of each set."""
        counts = counts_before(self._weights, samples_seen)
        return [n / order.epoch_length for n, order in zip(counts, self._orders, strict=True)]

    def spread(self, at_most: int) -> list[Sample]:
        """Each set's share of that many samples, spaced evenly over its shards."""
        samples: list[Sample] = []
        for source, wanted in enumerate(counts_before(self._weights, at_most)):
            ends = np.cumsum([0, *self._counts[source]])
            count = min(wanted, ends[-1])
            numbers = np.arange(count) * ends[-1] // max(count, 1)
            shards = ends.searchsorted(numbers, side="right") - 1
            places = (shards + self._first_shards[source]).tolist()
            samples += zip(places, (numbers - ends[shards]).tolist(), strict=True)
        return samples
