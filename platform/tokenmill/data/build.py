"""Builds shards: plan bundles of files, write each one anywhere, then publish the manifest."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenmill.artifacts import fingerprint
from tokenmill.data.holdout import hold_out
from tokenmill.data.readers import Document, read_documents
from tokenmill.data.shards import (
    SHARD_NAME,
    TOKENIZER_FOLDER,
    DataManifest,
    ShardEntry,
    TokenRow,
    write_shard,
)
from tokenmill.data.sources import Source, sources_fingerprint
from tokenmill.errors import InUse, UserError
from tokenmill.storage import Location
from tokenmill.text.chat import ChatRenderer
from tokenmill.text.tokenizer import Tokenizer

_MIN_BUNDLE_BYTES, _MAX_BUNDLE_BYTES = 4 << 20, 64 << 20
_ENCODE_DOCUMENTS = 4096


@dataclass(frozen=True)
class Bundle:
    """One task's files. Bundles depend on the inputs alone, never on the number of workers."""

    index: int
    files: list[Location]


@dataclass
class BundleResult:
    index: int
    shards: list[ShardEntry] = field(default_factory=list)
    documents: int = 0
    empty_documents: int = 0
    text_bytes: int = 0


@dataclass(frozen=True)
class ShardWriter:
    """What every task needs. It is sent to workers, so it holds the tokenizer as files."""

    out: Location
    tokenizer_files: dict[str, bytes]
    validation_fraction: float
    corpus_bytes: int

    def __call__(self, bundle: Bundle) -> BundleResult:
        tokenizer = _tokenizer(tuple(self.tokenizer_files.items()))
        result, rows = BundleResult(bundle.index), []
        documents = itertools.chain.from_iterable(map(read_documents, bundle.files))
        while group := list(itertools.islice(documents, _ENCODE_DOCUMENTS)):
            kept = [document for document in group if document.text.strip()]
            result.documents += len(kept)
            result.empty_documents += len(group) - len(kept)
            result.text_bytes += sum(len(document.text.encode()) for document in kept)
            rows += _encode(kept, tokenizer)
        splits = hold_out(rows, self.validation_fraction, self.corpus_bytes, bundle.index == 0)
        for split, members in splits.items():
            if members:
                result.shards.append(write_shard(self.out, split, members, tokenizer.vocab_size))
        return result


MapBundles = Callable[[ShardWriter, list[Bundle]], Iterable[BundleResult]]


def build_shards(
    sources: Sequence[Source],
    tokenizer: Tokenizer,
    out: Location,
    validation_fraction: float,
    map_bundles: MapBundles = map,
    in_use: bool = False,
) -> DataManifest:
    """Does nothing if `out` is up to date. If it is `in_use`, refuses to change it.

    A build that fails leaves an earlier one whole.
    """
    if not 0 <= validation_fraction <= 0.5:
        raise UserError("the validation fraction must be from 0 to 0.5")
    chat_settings = fingerprint(tokenizer.chat_template, tokenizer.named_tokens)
    inputs = sources_fingerprint(sources, tokenizer.fingerprint, chat_settings, validation_fraction)
    if (built := DataManifest.find(out)) and built.inputs == inputs and not built.damaged(out):
        return built

    DataManifest.claim(out)
    corpus_bytes = sum(source.size for source in sources)
    writer = ShardWriter(out, tokenizer.files, validation_fraction, corpus_bytes)
    results = sorted(
        map_bundles(writer, _bundles(sources, corpus_bytes)), key=lambda result: result.index
    )
    manifest = DataManifest(
        inputs=inputs,
        tokenizer=tokenizer.fingerprint,
        validation_fraction=validation_fraction,
        documents=sum(result.documents for result in results),
        empty_documents=sum(result.empty_documents for result in results),
        text_bytes=sum(result.text_bytes for result in results),
        shards=[shard for result in results for shard in result.shards],
    )
    if not manifest.split("train"):
        raise UserError(
            f"there is no text to train on in {sources[0].location} and the other inputs"
        )
    if in_use and built and built.fingerprint != manifest.fingerprint:
        _delete_unlisted(out, built)
        raise InUse(out)
    tokenizer.save(out / TOKENIZER_FOLDER)
    manifest.write(out)
    _delete_unlisted(out, manifest)
    return manifest


def _delete_unlisted(out: Location, manifest: DataManifest) -> None:
    listed = {shard.file for shard in manifest.shards}
    for file in out.children():
        if SHARD_NAME.fullmatch(file.name) and file.name not in listed:
            file.delete()


def _bundles(sources: Sequence[Source], corpus_bytes: int) -> list[Bundle]:
    target = min(max(corpus_bytes // 16, _MIN_BUNDLE_BYTES), _MAX_BUNDLE_BYTES)
    bundles: list[Bundle] = []
    room = 0
    for source in sources:
        if room <= 0:
            bundles.append(Bundle(len(bundles), []))
            room = target
        bundles[-1].files.append(source.location)
        room -= source.size
    return bundles


@functools.lru_cache(maxsize=1)
def _tokenizer(files: tuple[tuple[str, bytes], ...]) -> Tokenizer:
    return Tokenizer(dict(files))


def _encode(documents: Sequence[Document], tokenizer: Tokenizer) -> list[TokenRow]:
    texts = [document.content for document in documents if isinstance(document.content, str)]
    encoded, renderer, rows = iter(tokenizer.encode_documents(texts)), None, []
    for document in documents:
        if isinstance(document.content, str):
            rows.append(TokenRow(next(encoded), None))
            continue
        try:
            renderer = renderer or ChatRenderer(tokenizer)
            chat = renderer.encode(document.content, prompt_reply=False)
            if not any(chat.loss_mask):
                raise UserError("it has no assistant text to learn from")
        except UserError as error:
            raise UserError(f"{document.origin}: {error}") from None
        rows.append(TokenRow(np.array(chat.ids, np.uint32), np.array(chat.loss_mask)))
    return rows
