"""Makes a tokenizer folder from users' files."""

import itertools
import logging
from collections.abc import Iterator, Sequence

from tokenmill.data.entries import read_entries
from tokenmill.data.options import ReadOptions, chosen_settings
from tokenmill.data.pieces import corpus_size, cut
from tokenmill.data.sources import Source, sources_fingerprint
from tokenmill.data.tally import Tally
from tokenmill.errors import InUse
from tokenmill.storage import Location
from tokenmill.text.bulk import BulkEncoder
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tokenizer_training import Algorithm, TokenizerManifest, train_tokenizer

log = logging.getLogger(__name__)

SAMPLE_CHARACTERS = 256 << 20
_MEASURED_CHARACTERS = 1 << 20
_MAX_REPORTED = 32
_STRETCHES = 256  # of a sample, from one large file
_MEASURED_STRETCHES = 16  # entering a file reads megabytes, however little is taken


def build_tokenizer(
    sources: Sequence[Source],
    vocab_size: int,
    out: Location,
    options: ReadOptions,
    algorithm: Algorithm = "bpe",
    in_use: bool = False,
) -> TokenizerManifest:
    """Does nothing if `out` is up to date. If it is `in_use`, refuses to change it."""
    chosen = chosen_settings(options, ReadOptions) | ({} if algorithm == "bpe" else {algorithm: 1})
    inputs = sources_fingerprint(sources, vocab_size, *sorted(chosen.items()))
    if (built := TokenizerManifest.find(out)) and built.inputs == inputs:
        return built
    TokenizerManifest.claim(out)
    log.info("Training a tokenizer")
    tally = Tally(options.skip_bad_rows)
    texts = sample(sources, options, SAMPLE_CHARACTERS, tally)
    tokenizer = train_tokenizer(texts, vocab_size, algorithm)
    if tally.problems:
        skipped = tally.counts["skipped_rows"]
        log.warning("Skipped %d rows of the sample, such as %s", skipped, tally.problems[0])
    if in_use and built and Tokenizer.load(out).fingerprint != tokenizer.fingerprint:
        raise InUse(out)
    measured = _bytes_per_token(sources, options, tokenizer)
    tokenizer.save(out)
    manifest = TokenizerManifest(
        inputs=inputs, vocab_size=tokenizer.vocab_size, bytes_per_token=measured
    )
    manifest.write(out)
    return manifest


def sample(
    sources: Sequence[Source],
    options: ReadOptions,
    characters: int,
    tally: Tally,
    stretches: int = _STRETCHES,
) -> Iterator[str]:
    """At most that much, from evenly spaced places. The rest of the inputs is not read."""
    size = max(corpus_size(sources), 1)
    share, allowance = characters / size, 0.0
    worth_opening = characters / stretches / 4
    for source in sources:
        # Backwards, so that a file that cannot be entered midway gives all its share at the start.
        for piece in reversed([*cut(source, max(size // stretches, characters // 32))]):
            allowance += share * piece.weight
            if allowance < min(piece.weight, worth_opening):
                continue
            for entry in read_entries([piece], options, tally):
                yield (text := entry.text[: int(allowance)])
                allowance -= len(text)
                if allowance < 1:
                    break


def _bytes_per_token(
    sources: Sequence[Source], options: ReadOptions, tokenizer: Tokenizer
) -> dict[str, float]:
    encoder, measured = BulkEncoder(tokenizer), {}
    for name, group in _named_groups(sources).items():
        tally = Tally(skip_bad_rows=True)
        if texts := list(sample(group, options, _MEASURED_CHARACTERS, tally, _MEASURED_STRETCHES)):
            size = sum(len(text.encode()) for text in texts)
            measured[name] = round(size / max(len(encoder.encode(texts)[0]), 1), 2)
    return measured


def _named_groups(sources: Sequence[Source]) -> dict[str, list[Source]]:
    """Files, or if there are too many to list, the deepest folders of which there are not."""
    paths = [str(source.location).split("/") for source in sources]
    for depth in range(max(map(len, paths)), 0, -1):
        names = ["/".join(path[:depth]) for path in paths]
        if len(set(names)) <= _MAX_REPORTED:
            break
    pairs = itertools.groupby(sorted(zip(names, sources, strict=True)), lambda pair: pair[0])
    return {name or "/": [source for _, source in group] for name, group in pairs}
