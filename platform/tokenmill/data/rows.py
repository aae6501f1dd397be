"""Rows of tokens, held end to end so that no step has to loop over them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TokenRows:
    ids: np.ndarray
    lengths: np.ndarray
    loss_mask: np.ndarray | None = None  # None: every token is learned

    @property
    def offsets(self) -> np.ndarray:
        return np.concatenate([[0], self.lengths.cumsum()])

    def divide(self, heads: np.ndarray) -> tuple["TokenRows", "TokenRows"]:
        """The first `heads` tokens of each row, and the rest. Empty rows are dropped."""
        tails = self.lengths - heads
        sides = np.tile([True, False], len(heads))
        in_head = sides.repeat(np.column_stack([heads, tails]).ravel())
        return self._select(in_head, heads), self._select(~in_head, tails)

    def _select(self, kept: np.ndarray, lengths: np.ndarray) -> "TokenRows":
        mask = None if self.loss_mask is None else self.loss_mask[kept]
        return TokenRows(self.ids[kept], lengths[lengths > 0], mask)


def length_histogram(lengths: np.ndarray) -> dict[int, int]:
    """Rows by the least power of two that holds them."""
    powers, counts = np.unique(np.frexp(lengths - 1)[1], return_counts=True)
    return {1 << int(power): int(count) for power, count in zip(powers, counts, strict=True)}
