"""The shard format: an Arrow IPC file with one record batch, and a row for each document."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from tokenmill.artifacts import Manifest, fingerprint
from tokenmill.data.rows import TokenRows
from tokenmill.data.tally import Losses
from tokenmill.errors import UserError
from tokenmill.storage import Location

Split = Literal["train", "validation"]
TOKENIZER_FOLDER = "tokenizer"
SHARD_NAME = re.compile(r"(train|validation)-[0-9a-f]{20}\.arrow")
SHARD_TOKENS = 16 << 20


class ShardEntry(BaseModel):
    file: str  # named after its contents
    split: Split
    rows: int
    tokens: int
    size: int


class DataManifest(Losses, Manifest):
    KIND: ClassVar[str] = "shards"
    FORMAT: ClassVar[int] = 1

    inputs: str  # a fingerprint of the input files and settings
    tokenizer: str
    validation_fraction: float
    documents: int
    text_bytes: int
    options: dict[str, Any] = Field(default_factory=dict)  # those that are not the default
    pairs: bool = False  # each chosen row is followed by its rejected one
    shapes: dict[str, int] = Field(default_factory=dict)  # input rows, by how they were read
    # Rows, by the least power of two that holds their tokens.
    lengths: dict[int, int] = Field(default_factory=dict)
    first_skipped_rows: list[str] = Field(default_factory=list)
    files: list[str] = Field(default_factory=list)  # the first of the inputs
    model_labelled: int = 0  # input rows that say so
    shards: list[ShardEntry]

    @property
    def has_chats(self) -> bool:
        """Or pairs of them. A manifest may lack the shapes, and then it cannot be ruled out."""
        return not (self.shapes and all(shape.startswith("text") for shape in self.shapes))

    @staticmethod
    def read(folder: Location) -> "DataManifest":
        manifest = DataManifest.find(folder)
        if manifest is None:
            raise UserError(f"{folder} holds no finished shards: run `tokenmill data build`")
        if damaged := missing_shards(folder, manifest.shards):
            raise UserError(f"{folder / damaged[0]} is missing or cut short: build the data again")
        return manifest

    @property
    def fingerprint(self) -> str:
        """Of the contents alone, so it survives a move or a rebuild."""
        return fingerprint(self.tokenizer, [shard.file for shard in self.shards])

    def split(self, split: Split) -> list[ShardEntry]:
        return [shard for shard in self.shards if shard.split == split]

    def tokens(self, split: Split) -> int:
        return sum(shard.tokens for shard in self.split(split))


def missing_shards(folder: Location, shards: Sequence[ShardEntry]) -> list[str]:
    """Or cut short."""
    sizes = {info.base_name: info.size for info in folder.listing()}
    return [shard.file for shard in shards if sizes.get(shard.file) != shard.size]


def shard_digest(contents: pa.Buffer) -> str:
    return hashlib.sha256(contents).hexdigest()[:20]


class ShardWriter:
    """Gathers rows, and writes a shard whenever it has enough."""

    def __init__(self, folder: Location, split: Split, vocab_size: int) -> None:
        self._folder, self._split = folder, split
        self._dtype = np.dtype(np.uint16 if vocab_size <= 1 << 16 else np.uint32)
        self._written: list[ShardEntry] = []
        self._begin()

    def add(self, rows: TokenRows) -> None:
        if not len(rows.ids):
            return
        if rows.loss_mask is not None:
            self._masks.append((self._tokens, rows.loss_mask))
        self._ids += rows.ids.astype(self._dtype).data
        self._lengths.append(rows.lengths)
        self._tokens += len(rows.ids)
        if self._tokens >= SHARD_TOKENS:
            self.finish()

    def finish(self) -> list[ShardEntry]:
        """All that it has written."""
        if self._tokens:
            self._written.append(self._write(self._batch()))
            self._begin()
        return self._written

    def _begin(self) -> None:
        self._ids, self._tokens = bytearray(), 0
        self._lengths: list[np.ndarray] = []
        self._masks: list[tuple[int, np.ndarray]] = []

    def _batch(self) -> pa.RecordBatch:
        offsets = np.concatenate([[0], *self._lengths]).cumsum()
        tokens = _lists(offsets, pa.from_numpy_dtype(self._dtype), self._ids)
        masks = pa.nulls(len(tokens), pa.large_list(pa.bool_()))
        if self._masks:
            learned = np.ones(self._tokens, bool)
            for start, mask in self._masks:
                learned[start : start + len(mask)] = mask
            masks = _lists(offsets, pa.bool_(), np.packbits(learned, bitorder="little"))
        return pa.record_batch({"tokens": tokens, "loss_mask": masks})

    def _write(self, batch: pa.RecordBatch) -> ShardEntry:
        def serialize(sink: pa.NativeFile) -> int:
            with pa.ipc.new_file(sink, batch.schema) as writer:
                writer.write_batch(batch)
            return sink.tell()

        # Measured first: a buffer that grows would take up to three times the memory.
        contents = pa.py_buffer(bytearray(serialize(pa.MockOutputStream())))
        serialize(pa.FixedSizeBufferWriter(contents))
        name = f"{self._split}-{shard_digest(contents)}.arrow"
        (self._folder / name).write(memoryview(contents))
        return ShardEntry(
            file=name, split=self._split, rows=len(batch), tokens=self._tokens, size=len(contents)
        )


def _lists(offsets: np.ndarray, kind: pa.DataType, values: np.ndarray | bytearray) -> pa.Array:
    """From buffers, because converting an array makes pyarrow import pandas."""
    flat = pa.Array.from_buffers(kind, int(offsets[-1]), [None, pa.py_buffer(values)])
    buffers = [None, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(pa.large_list(kind), len(offsets) - 1, buffers, children=[flat])


@dataclass(frozen=True)
class Shard:
    """Views of the file's own bytes: nothing is copied until a sample is cut."""

    ids: np.ndarray  # all documents, end to end
    offsets: np.ndarray  # where each starts, and where the last ends
    mask_bits: pa.BooleanArray | None

    @staticmethod
    def of(contents: pa.Buffer) -> "Shard":
        batch = pa.ipc.open_file(contents).get_batch(0)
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
