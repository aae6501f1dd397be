"""Chooses the validation split from the documents' contents, so copies fall on one side."""

import hashlib
from collections.abc import Sequence

from tokenmill.data.shards import Split, TokenRow

_MIN_CUT_TOKENS = 4096
_BYTES_PER_TOKEN = 4
_SHARES_OF_BUDGET = 16


def hold_out(
    rows: Sequence[TokenRow], fraction: float, corpus_bytes: int, at_least_one: bool
) -> dict[Split, list[TokenRow]]:
    """Documents are held out whole, by hash.

    A text too large for that, one that alone would fill a sixteenth of the validation split,
    gives up its last `fraction` instead. Otherwise a few books would yield nothing or far too much.
    """
    budget = fraction * corpus_bytes / _BYTES_PER_TOKEN
    large = max(budget / _SHARES_OF_BUDGET, _MIN_CUT_TOKENS)
    ranks = [_rank(row) for row in rows]
    cut = [row.loss_mask is None and len(row.ids) > large for row in rows]
    threshold = fraction
    if at_least_one and fraction and rows and not any(cut):
        if len(set(ranks)) == 1:
            cut = [True] * len(rows)
        else:
            distinct = sorted(set(ranks))
            threshold = min(max(fraction, distinct[1]), distinct[-1])

    splits: dict[Split, list[TokenRow]] = {"train": [], "validation": []}
    for row, rank, is_cut in zip(rows, ranks, cut, strict=True):
        tail = max(round(fraction * len(row.ids)), 2)
        if is_cut and fraction and len(row.ids) >= tail + 2:
            splits["train"].append(_part(row, slice(None, -tail)))
            splits["validation"].append(_part(row, slice(-tail, None)))
        else:
            splits["validation" if rank < threshold and not is_cut else "train"].append(row)
    return splits


def _rank(row: TokenRow) -> float:
    return int.from_bytes(hashlib.sha256(row.ids.data).digest()[:6]) / (1 << 48)


def _part(row: TokenRow, part: slice) -> TokenRow:
    return TokenRow(row.ids[part], None if row.loss_mask is None else row.loss_mask[part])
