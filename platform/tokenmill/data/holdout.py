"""Chooses the validation split from the documents' contents, so copies fall on one side."""

import dataclasses
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tokenmill.data.rows import TokenRows
from tokenmill.data.tokenizing import BYTES_PER_TOKEN, Tokenized

_MIN_CUT_TOKENS = 4096


@dataclass(frozen=True)
class Holdout:
    """Documents are held out whole, by rank.

    A text that would overfill the validation split by itself gives up its last `fraction` instead.
    Otherwise a few books would yield nothing or far too much.
    """

    fraction: float
    below_rank: float
    cut_above_tokens: float

    @staticmethod
    def of(fraction: float, corpus_bytes: int) -> "Holdout":
        budget = fraction * corpus_bytes / BYTES_PER_TOKEN
        return Holdout(fraction, fraction, max(budget, _MIN_CUT_TOKENS))

    def for_few_documents(self, lowest_ranks: Iterable[float]) -> "Holdout":
        """For when chance has left a split empty."""
        if len(distinct := sorted(set(lowest_ranks))) > 1:
            return dataclasses.replace(self, below_rank=distinct[1])
        return dataclasses.replace(self, below_rank=0, cut_above_tokens=0)

    def divide(self, tokenized: Tokenized, ranks: np.ndarray) -> tuple[TokenRows, TokenRows]:
        """Training rows, and validation rows."""
        rows, lengths = tokenized.rows, tokenized.rows.lengths
        heads = np.where(ranks < self.below_rank, 0, lengths)
        if self.fraction and rows.loss_mask is None:
            tails = np.maximum((self.fraction * lengths).round().astype(np.int64), 2)
            large = tokenized.sizes > self.cut_above_tokens
            heads = np.where(large, lengths - tails * (lengths >= tails + 2), heads)
        return rows.divide(heads)


def rank_of(identity: np.ndarray) -> float:
    """From 0 to 1."""
    return (int.from_bytes(hashlib.sha256(identity.data).digest()[:8]) >> 16) / (1 << 48)


def ranks_of(tokenized: Tokenized) -> np.ndarray:
    return np.fromiter(map(rank_of, tokenized.identities), float)
