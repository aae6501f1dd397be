"""What a build does with one bundle. It may run on any node, and leaves its result in a file."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel

from tokenmill.artifacts import fingerprint
from tokenmill.data.duplicates import VERDICTS, sign
from tokenmill.data.entries import Entry, in_groups, read_entries
from tokenmill.data.holdout import Holdout, ranks_of
from tokenmill.data.options import BuildOptions
from tokenmill.data.pieces import Bundle
from tokenmill.data.records import Problem
from tokenmill.data.rows import length_histogram
from tokenmill.data.shards import ShardEntry, ShardWriter
from tokenmill.data.tally import Tally
from tokenmill.data.tokenizing import DocumentEncoder
from tokenmill.errors import UserError
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.data.overlap import Overlap


class Receipt(BaseModel):
    """Written after a bundle's shards, so that a killed build need not make them again."""

    shards: list[ShardEntry]
    counts: Counter[str]
    shapes: Counter[str]
    lengths: Counter[int]
    problems: list[Problem]
    lowest_ranks: list[float]


@dataclass(frozen=True)
class Signing:
    work: Location
    options: BuildOptions

    def result(self, bundle: Bundle) -> Location:
        return self.work / f"{bundle.index}.signatures"

    def __call__(self, bundle: Bundle) -> None:
        entries = read_entries(bundle.pieces, self.options, Tally(self.options.skip_bad_rows))
        near = self.options.dedup == "near"
        self.result(bundle).write(b"".join(sign(group, near) for group in in_groups(entries)))


def verdicts_file(work: Location, bundle: Bundle) -> Location:
    return work / f"{bundle.index}.verdicts"


@dataclass(frozen=True)
class Tokenizing:
    """It is sent to workers, so it holds the tokenizer as files."""

    work: Location
    options: BuildOptions
    out: Location
    tokenizer_files: dict[str, bytes]
    holdout: Holdout
    overlap: "Overlap | None"

    def result(self, bundle: Bundle) -> Location:
        return self.work / f"{bundle.index}-{fingerprint(vars(self.holdout))[:8]}.json"

    def __call__(self, bundle: Bundle) -> None:
        encoder = _encoder(tuple(self.tokenizer_files.items()), self.options.max_tokens)
        vocab_size, tally = encoder.tokenizer.vocab_size, Tally(self.options.skip_bad_rows)
        writers = [
            ShardWriter(self.out, "train", vocab_size),
            ShardWriter(self.out, "validation", vocab_size),
        ]
        lengths: Counter[int] = Counter()
        lowest_ranks = np.empty(0)
        for group in self._kept_groups(bundle, tally):
            tokenized = encoder.encode(group, tally)
            ranks = ranks_of(tokenized)
            for writer, rows in zip(writers, self.holdout.divide(tokenized, ranks), strict=True):
                writer.add(rows)
            lengths.update(length_histogram(tokenized.rows.lengths))
            lowest_ranks = np.union1d(lowest_ranks, ranks)[:2]
        receipt = Receipt(
            shards=[shard for writer in writers for shard in writer.finish()],
            counts=tally.counts,
            shapes=tally.shapes,
            lengths=lengths,
            problems=tally.problems,
            lowest_ranks=lowest_ranks.tolist(),
        )
        self.result(bundle).write(receipt.model_dump_json().encode())

    def _kept_groups(self, bundle: Bundle, tally: Tally) -> Iterator[list[Entry]]:
        entries = read_entries(bundle.pieces, self.options, tally)
        if self.options.dedup != "off":
            entries = _without_repeats(entries, verdicts_file(self.work, bundle).read(), tally)
        for group in in_groups(entries):
            kept = group
            if self.overlap:
                found = self.overlap.found_in([entry.text for entry in group])
                for entry in itertools.compress(group, found):
                    entry.leave_out("overlapping_documents", tally)
                kept = list(itertools.compress(group, ~found))
            if kept:
                yield kept


def _without_repeats(entries: Iterator[Entry], verdicts: bytes, tally: Tally) -> Iterator[Entry]:
    for entry, verdict in itertools.zip_longest(entries, verdicts):
        if entry is None or verdict is None:
            raise UserError("an input changed during the build: run it again")
        if repeat := VERDICTS[verdict]:
            entry.leave_out(repeat, tally)
        else:
            yield entry


@functools.lru_cache(maxsize=1)
def _encoder(files: tuple[tuple[str, bytes], ...], max_tokens: int | None) -> DocumentEncoder:
    return DocumentEncoder(Tokenizer(dict(files)), max_tokens)
