"""Makes a tokenizer folder from users' files."""

import logging
import random
from collections.abc import Iterator, Sequence

from tokenmill.data.readers import read_documents
from tokenmill.data.sources import Source, sources_fingerprint
from tokenmill.errors import InUse
from tokenmill.storage import Location
from tokenmill.text.bpe import TokenizerManifest, train_bpe
from tokenmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

SAMPLE_BYTES = 256 << 20


def build_tokenizer(
    sources: Sequence[Source], vocab_size: int, out: Location, in_use: bool = False
) -> TokenizerManifest:
    """Does nothing if `out` is up to date. If it is `in_use`, refuses to change it."""
    inputs = sources_fingerprint(sources, vocab_size)
    if (built := TokenizerManifest.find(out)) and built.inputs == inputs:
        return built
    TokenizerManifest.claim(out)
    log.info("Training a tokenizer")
    tokenizer = train_bpe(_sample(sources), vocab_size)
    if in_use and built and Tokenizer.load(out).fingerprint != tokenizer.fingerprint:
        raise InUse(out)
    tokenizer.save(out)
    manifest = TokenizerManifest(inputs=inputs, vocab_size=tokenizer.vocab_size)
    manifest.write(out)
    return manifest


def _sample(sources: Sequence[Source]) -> Iterator[str]:
    """An even sample: the same share of short documents by number, and of long ones by length."""
    share = min(SAMPLE_BYTES / max(sum(source.size for source in sources), 1), 1)
    chance = random.Random(0)
    for source in sources:
        for document in read_documents(source.location):
            text = document.text
            if len(text) > 1 << 20:
                yield text[: round(share * len(text))]
            elif chance.random() < share:
                yield text
