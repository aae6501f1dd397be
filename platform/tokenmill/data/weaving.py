"""Packs whole sequences into one flat run of tokens, with no padding and no prefix twice."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Example(NamedTuple):
    ids: np.ndarray
    learned: np.ndarray

    def trimmed(self) -> "Example":
        """What follows its last label can change no loss."""
        end = np.flatnonzero(self.learned).max(initial=0) + 1
        return Example(self.ids[:end], self.learned[:end])


class Woven(NamedTuple):
    """T tokens stand for S sequences, of at most L tokens each and N labels in all."""

    tokens: np.ndarray  # [T]
    positions: np.ndarray  # [T]
    paths: np.ndarray  # [S, L]: each sequence's tokens, as indexes of `tokens`
    lengths: np.ndarray  # [S]
    places: np.ndarray  # [T]: a place of each token in `paths`, flattened
    sources: np.ndarray  # [N]: the token that each label follows, sequence by sequence
    labels: np.ndarray  # [N]
    owners: np.ndarray  # [N]: the sequence of each label


def weave(examples: Sequence[Example]) -> Woven:
    """With no examples it has one idle token, so that a model can still run."""
    lengths = np.array([len(example.ids) for example in examples], np.int64)
    paths = np.zeros((max(len(examples), 1), lengths.max(initial=1)), np.int64)
    places = [np.zeros(0 if examples else 1, np.int64)]
    ids, count = np.zeros_like(paths), 0
    # In sorted order, a sequence shares the most with the one before it.
    order = sorted(range(len(examples)), key=lambda number: examples[number].ids.tobytes())
    for before, number in itertools.pairwise([-1, *order]):
        length, shared = int(lengths[number]), 0
        ids[number, :length] = examples[number].ids
        if before >= 0:
            same = (ids[before] == ids[number])[: min(length, lengths[before])]
            shared = int(np.append(same, False).argmin())
            paths[number, :shared] = paths[before, :shared]
        paths[number, shared:length] = range(count, count := count + length - shared)
        places.append(number * paths.shape[1] + np.arange(shared, length))
    learned = np.zeros(paths.shape, bool)
    for number, example in enumerate(examples):
        learned[number, 1 : len(example.ids)] = example.learned[1:]
    flat, (owners, columns) = np.concatenate(places), learned.nonzero()
    sources, labels = paths[owners, columns - 1], ids[owners, columns]
    return Woven(
        ids.ravel()[flat], flat % paths.shape[1], paths, lengths, flat, sources, labels, owners
    )


def split_by_room(groups: Sequence[Sequence[Example]], room: int) -> Iterator[list[int]]:
    """The groups' numbers, in parts whose sequences would fill `room` tokens if padded alike."""
    part: list[int] = []
    count = longest = 0
    for number, group in enumerate(groups):
        own = max(len(example.ids) for example in group)
        if part and (count + len(group)) * max(longest, own) > room:
            yield part
            part, count, longest = [], 0, 0
        part.append(number)
        count, longest = count + len(group), max(longest, own)
    if part:
        yield part
