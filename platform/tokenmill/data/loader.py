"""The samples of one split of a mixture, by number."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenmill.data.mixture import Mixture
from tokenmill.data.order import WINDOW_SHARDS, SampleOrder, counts_before, source_of
from tokenmill.data.packing import PackedRows, PackedText, Sample
from tokenmill.data.shards import Split
from tokenmill.data.weaving import Example


class Loader:
    def __init__(
        self, mixture: Mixture, split: Split, length: int, seed: int = 0, whole: bool = False
    ) -> None:
        """A sample is a row of `length` tokens, or else a `whole` chat or pair."""
        self._folders = list(mixture.shares)
        self._weights = [one.weight for one in mixture.sets]
        shards = [[(one.folder, s) for s in one.manifest.split(split)] for one in mixture.sets]
        whole_rows, kept_open = (
            whole * (1 + mixture.sets[0].manifest.pairs),
            WINDOW_SHARDS * len(shards),
        )
        self._text = PackedText(
            [*itertools.chain(*shards)], length, kept_open, mixture.cache_gb, whole_rows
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

    def examples(self, sample: Sample) -> list[Example]:
        return self._text.examples(sample)

    def longest(self, count: int) -> list[Sample]:
        """Among the whole samples of each set's first shards."""
        spans = itertools.pairwise(self._first_shards)
        found = [
            (int(lengths[row]), (shard, int(row)))
            for start, end in spans
            for shard in range(start, min(end, start + WINDOW_SHARDS))
            for lengths in [self._text.lengths(shard)]
            for row in lengths.argsort()[-count:]
        ]
        return [sample for _, sample in sorted(found)[-count:]]

    def progress(self, samples_seen: int) -> dict[str, Any]:
        epochs = self.epochs(samples_seen)
        by_set = {"epochs": dict(zip(self._folders, epochs, strict=True))} if epochs[1:] else {}
        return {"epoch": max(epochs)} | by_set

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
