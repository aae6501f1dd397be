"""The shard format: an Arrow IPC file with one record batch, and a row for each document."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tokenmill.artifacts import Manifest, fingerprint
from tokenmill.errors import UserError
from tokenmill.storage import Location

Split = Literal["train", "validation"]
TOKENIZER_FOLDER = "tokenizer"
SHARD_NAME = re.compile(r"(train|validation)-[0-9a-f]{20}\.arrow")


class TokenRow(NamedTuple):
    ids: np.ndarray
    loss_mask: np.ndarray | None  # None: every token is learned


class ShardEntry(BaseModel):
    file: str  # named after its contents
    split: Split
    rows: int
    tokens: int
    size: int


class DataManifest(Manifest):
    KIND: ClassVar[str] = "shards"
    FORMAT: ClassVar[int] = 1

    inputs: str  # a fingerprint of the input files and settings
    tokenizer: str
    validation_fraction: float
    documents: int
    empty_documents: int
    text_bytes: int
    shards: list[ShardEntry]

    @staticmethod
    def read(folder: Location) -> "DataManifest":
        manifest = DataManifest.find(folder)
        if manifest is None:
            raise UserError(f"{folder} holds no finished shards: run `tokenmill data build`")
        if damaged := manifest.damaged(folder):
            raise UserError(f"{folder / damaged[0]} is missing or cut short: build the data again")
        return manifest

    @property
    def fingerprint(self) -> str:
        """Of the contents alone, so it survives a move or a rebuild."""
        return fingerprint(self.tokenizer, [shard.file for shard in self.shards])

    def split(self, split: Split) -> list[ShardEntry]:
        return [shard for shard in self.shards if shard.split == split]

    def damaged(self, folder: Location) -> list[str]:
        """The shards that are missing or cut short."""
        sizes = {info.base_name: info.size for info in folder.listing()}
        return [shard.file for shard in self.shards if sizes.get(shard.file) != shard.size]


def write_shard(
    folder: Location, split: Split, rows: Sequence[TokenRow], vocab_size: int
) -> ShardEntry:
    offsets = np.cumsum([0, *(len(row.ids) for row in rows)])
    dtype = np.uint16 if vocab_size <= 1 << 16 else np.uint32
    ids = np.concatenate([row.ids for row in rows], dtype=dtype, casting="unsafe")
    if all(row.loss_mask is None for row in rows):
        masks = pa.nulls(len(rows), pa.large_list(pa.bool_()))
    else:
        flat = [
            np.ones(len(row.ids), bool) if row.loss_mask is None else row.loss_mask for row in rows
        ]
        masks = pa.LargeListArray.from_arrays(offsets, np.concatenate(flat))
    batch = pa.record_batch(
        {"tokens": pa.LargeListArray.from_arrays(offsets, ids), "loss_mask": masks}
    )
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    contents = memoryview(sink.getvalue())
    name = f"{split}-{hashlib.sha256(contents).hexdigest()[:20]}.arrow"
    (folder / name).write(contents)
    return ShardEntry(file=name, split=split, rows=len(rows), tokens=len(ids), size=len(contents))


@dataclass(frozen=True)
class Shard:
    """Views of the file's own bytes: nothing is copied until a sample is cut."""

    ids: np.ndarray  # all documents, end to end
    offsets: np.ndarray  # where each starts, and where the last ends
    mask_bits: pa.BooleanArray | None

    @staticmethod
    def open(file: Location) -> "Shard":
        batch = pa.ipc.open_file(file.map()).get_batch(0)
        tokens, masks = batch["tokens"], batch["loss_mask"]
        return Shard(
            tokens.values.to_numpy(zero_copy_only=True),
            tokens.offsets.to_numpy(zero_copy_only=True),
            None if masks.null_count else masks.values,
        )

    def loss_mask(self, start: int, end: int) -> np.ndarray:
        if self.mask_bits is None:
            return np.ones(end - start, bool)
        return self.mask_bits[start:end].to_numpy(zero_copy_only=False)
