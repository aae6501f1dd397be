"""What a shard set holds, as a person would check it."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenmill.data.rows import length_histogram
from tokenmill.data.shards import TOKENIZER_FOLDER, DataManifest, Shard
from tokenmill.data.tally import Losses
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer

SHOWN_TOKENS = 256


def summarize(manifest: DataManifest, zeros: bool = True) -> dict[str, Any]:
    losses = {name: getattr(manifest, name) for name in Losses.model_fields}
    return {
        "documents": manifest.documents,
        "tokens": sum(shard.tokens for shard in manifest.shards),
        "train_tokens": manifest.tokens("train"),
        "validation_tokens": manifest.tokens("validation"),
        "text_bytes": manifest.text_bytes,
        "shards": len(manifest.shards),
        "shapes": manifest.shapes,
        **{name: count for name, count in losses.items() if count or zeros},
    }


def row_lengths(folder: Location, manifest: DataManifest) -> dict[int, int]:
    """A manifest may lack them, and then the shards are read."""
    lengths = Counter(manifest.lengths)
    for entry in [] if lengths else manifest.shards:
        lengths.update(length_histogram(np.diff(Shard.of((folder / entry.file).map()).offsets)))
    return dict(sorted(lengths.items()))


def decoded_rows(folder: Location, manifest: DataManifest) -> Iterator[list[dict[str, Any]]]:
    """Each chat, and the start of each text, as stretches of `text` that are `learned` or not."""
    tokenizer = Tokenizer.load(folder / TOKENIZER_FOLDER)
    for entry in manifest.split("train") + manifest.split("validation"):
        shard = Shard.of((folder / entry.file).map())
        for start, end in itertools.pairwise(shard.offsets):
            if shard.mask_bits is None or shard.loss_mask(start, end).all():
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
