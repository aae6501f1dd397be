"""What a shard set holds, as a person would check it."""

import itertools
from collections.abc import Iterator
from typing import Any

from tokenmill.data.shards import TOKENIZER_FOLDER, DataManifest, Shard
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer

SHOWN_TOKENS = 256


def summarize(manifest: DataManifest) -> dict[str, Any]:
    return {
        "documents": manifest.documents,
        "tokens": sum(shard.tokens for shard in manifest.shards),
        "train_tokens": sum(shard.tokens for shard in manifest.split("train")),
        "validation_tokens": sum(shard.tokens for shard in manifest.split("validation")),
        "empty_documents": manifest.empty_documents,
        "text_bytes": manifest.text_bytes,
        "shards": len(manifest.shards),
    }


def decoded_rows(folder: Location, manifest: DataManifest) -> Iterator[list[dict[str, Any]]]:
    """The start of each document, as stretches of `text` that are `learned` or not."""
    tokenizer = Tokenizer.load(folder / TOKENIZER_FOLDER)
    for entry in manifest.split("train") + manifest.split("validation"):
        shard = Shard.open(folder / entry.file)
        for start, end in itertools.pairwise(shard.offsets):
            end = min(end, start + SHOWN_TOKENS)
            pairs = zip(
                shard.loss_mask(start, end).tolist(), shard.ids[start:end].tolist(), strict=True
            )
            yield [
                {
                    "text": tokenizer.decode([i for _, i in run], keep_special=True),
                    "learned": learned,
                }
                for learned, run in itertools.groupby(pairs, key=lambda pair: pair[0])
            ]
