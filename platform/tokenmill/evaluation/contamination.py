"""Finds the rows of tasks that a model's training shards quote."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.data.mixture import Mixture, ShardSet
from tokenmill.data.shards import Shard
from tokenmill.evaluation.tasks import Task

log = logging.getLogger(__name__)

_SLICE_TOKENS, _REPEATED_TOKENS = 1 << 20, 128


class Quotes(NamedTuple):
    rows: dict[str, list[bool]]  # by task
    about: dict[str, Any]


def find_quotes(tasks: Sequence[Task], folders: Sequence[str], most_tokens: int) -> Quotes:
    """By the runs of words that `data build --exclude-overlap` looks for."""
    from tokenmill.data.overlap import Overlap, quotable_runs

    texts = {task.name: [task.kind.text_of(item) for item in task.items] for task in tasks}
    runs = np.unique(np.concatenate([r for own in texts.values() for r in quotable_runs(own)]))
    sets = [Mixture.read({folder: 1}).sets[0] for folder in folders]
    # The small sets, such as those for tuning, are the likeliest to hold a test.
    sets.sort(key=lambda one: one.manifest.tokens("train"))
    total = sum(one.manifest.tokens("train") for one in sets)
    log.info("Looking for the rows in the training shards")
    overlap, found, scanned = Overlap(runs), np.empty(0, np.uint64), 0
    for text, tokens in (piece for one in sets for piece in _slices(one)):
        if len(runs):
            found = np.union1d(found, np.concatenate([own for _, own in overlap.matches([text])]))
        if (scanned := scanned + tokens) >= most_tokens:
            break
    rows = {
        name: Overlap(found).found_in(own).tolist() if len(found) else [False] * len(own)
        for name, own in texts.items()
    }
    return Quotes(rows, {"shards": list(folders), "share_scanned": scanned / max(total, 1)})


def _slices(shards: ShardSet) -> Iterator[tuple[str, int]]:
    """Texts, each with its count of new tokens. A table decodes far faster than the tokenizer."""
    tokenizer = shards.load_tokenizer()
    pieces = pa.array(map(tokenizer.token_bytes, range(tokenizer.vocab_size)), pa.large_binary())
    for entry in shards.manifest.split("train"):
        ids = Shard.of((shards.folder / entry.file).map()).ids
        for start in range(0, len(ids), _SLICE_TOKENS):
            taken = pieces.take(ids[max(start - _REPEATED_TOKENS, 0) : start + _SLICE_TOKENS])
            text = taken.buffers()[2].to_pybytes().decode(errors="ignore")
            yield text, min(len(ids) - start, _SLICE_TOKENS)
