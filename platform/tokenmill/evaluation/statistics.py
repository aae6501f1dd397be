"""Scores as ratios of sums over rows, with 95% intervals, alone and as paired differences."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Row = Mapping[str, Any]

_Z = 1.959963984540054
_LARGEST_EXPONENT = 700


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # None: one row says nothing about the spread


@dataclass(frozen=True)
class Metric:
    """`shown(sum(of) / sum(per))`, over the rows that have `of`. Without `per`, a mean."""

    of: str
    per: str | None = None
    shown: Callable[[float], float] = float  # monotonic

    def rows_with(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if row.get(self.of) is not None]


def perplexity(mean_logprob: float) -> float:
    return math.exp(min(-mean_logprob, _LARGEST_EXPONENT))


def bits(nats: float) -> float:
    return -nats / math.log(2)


def estimate(metric: Metric, rows: Sequence[Row]) -> Estimate | None:
    """Wilson's interval for a share, and Student's on the linearised ratio for the rest."""
    rows = metric.rows_with(rows)
    if not (linear := _linearised(metric, rows)):
        return None
    ratio, influences = linear
    if _is_share(metric, rows):
        count = len(rows) + _Z**2
        middle = (ratio * len(rows) + _Z**2 / 2) / count
        reach = _Z * math.sqrt(len(rows) * ratio * (1 - ratio) + _Z**2 / 4) / count
        return Estimate(ratio, (max(middle - reach, 0), min(middle + reach, 1)))
    if (spread := _reach(influences)) is None:
        return Estimate(metric.shown(ratio), None)
    low, high = sorted(metric.shown(ratio + side * spread) for side in (-1, 1))
    return Estimate(metric.shown(ratio), (low, high))


def difference(metric: Metric, before: Sequence[Row], after: Sequence[Row]) -> Estimate | None:
    """After minus before, row by row, so that how hard a row is drops out."""
    pairs = [pair for pair in zip(before, after, strict=True) if len(metric.rows_with(pair)) == 2]
    before, after = [a for a, _ in pairs], [b for _, b in pairs]
    if not ((first := _linearised(metric, before)) and (second := _linearised(metric, after))):
        return None
    change = metric.shown(second[0]) - metric.shown(first[0])
    if _is_share(metric, [*before, *after]):
        # Agresti and Min add half a row to each of the four outcomes.
        moves = [b[metric.of] - a[metric.of] for a, b in pairs]
        gained, lost, count = moves.count(1) + 0.5, moves.count(-1) + 0.5, len(pairs) + 2
        middle = (gained - lost) / count
        reach = _Z * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
        return Estimate(change, (max(middle - reach, -1), min(middle + reach, 1)))
    if (spread := _reach(second[1] - first[1])) is None:
        return Estimate(change, None)
    ends = (metric.shown(second[0] + side * spread) - metric.shown(first[0]) for side in (-1, 1))
    low, high = sorted(ends)
    return Estimate(change, (low, high))


def _is_share(metric: Metric, rows: Sequence[Row]) -> bool:
    return not metric.per and all(isinstance(row[metric.of], bool) for row in rows)


def _linearised(metric: Metric, rows: Sequence[Row]) -> tuple[float, np.ndarray] | None:
    """The ratio, and each row's pull on it."""
    tops = np.array([row[metric.of] for row in rows], float)
    bottoms = np.array([row[metric.per] if metric.per else 1 for row in rows], float)
    if not bottoms.sum():
        return None
    ratio = float(tops.sum() / bottoms.sum())
    return ratio, (tops - ratio * bottoms) / bottoms.mean()


def _reach(influences: np.ndarray) -> float | None:
    from scipy.special import stdtrit

    if (count := len(influences)) < 2:
        return None
    return float(stdtrit(count - 1, 0.975) * influences.std(ddof=1) / math.sqrt(count))
