"""One metric over the steps, and a view of it that is small enough to draw."""

from typing import NotRequired, TypedDict

import numpy as np

MOST_POINTS = 1000


class Curve(TypedDict):
    steps: list[float]
    values: list[float]
    low: NotRequired[list[float]]
    high: NotRequired[list[float]]


class Series:
    """Steps only rise. Spare room at the end keeps an append from copying the whole."""

    def __init__(self) -> None:
        self._steps, self._values, self._length = np.empty(0, np.int32), np.empty(0), 0

    def __len__(self) -> int:
        return self._length

    @property
    def last(self) -> float:
        return float(self._values[self._length - 1])

    def extend(self, steps: np.ndarray, values: np.ndarray) -> None:
        start, end = self._length, self._length + len(steps)
        if end > len(self._steps):
            roomier = np.empty(2 * end, np.int32), np.empty(2 * end)
            roomier[0][:start], roomier[1][:start] = self._steps[:start], self._values[:start]
            self._steps, self._values = roomier
        self._steps[start:end], self._values[start:end], self._length = steps, values, end

    def curve(self, first: int, last: int) -> Curve:
        """From step `first` to `last`, and one point past each so that the line meets the frame.

        Where there are too many points, each stretch of them gives its mean, and its lowest and
        highest value, so that a spike of one step still shows.
        """
        start, end = self._steps[: self._length].searchsorted(np.array([first, last], np.int32))
        end += end < self._length and self._steps[end] == last
        within = slice(max(start - 1, 0), min(end + 1, self._length))
        steps, values = self._steps[within], self._values[within]
        if len(steps) <= MOST_POINTS:
            return {"steps": steps.tolist(), "values": values.tolist()}
        # A power of two, so that the stretches stay where they are as a run grows.
        stride = 1 << ((len(steps) - 1) // MOST_POINTS).bit_length()
        starts = np.arange(0, len(steps), stride)
        ends = np.minimum(starts + stride, len(steps))
        return {
            "steps": (steps[starts] / 2 + steps[ends - 1] / 2).tolist(),
            "values": (np.add.reduceat(values, starts) / (ends - starts)).tolist(),
            "low": np.minimum.reduceat(values, starts).tolist(),
            "high": np.maximum.reduceat(values, starts).tolist(),
        }
