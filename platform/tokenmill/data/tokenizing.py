"""Turns documents into rows of tokens."""

import datetime
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from tokenmill.data.conversations import Chat, Pair
from tokenmill.data.decoding import open_bytes
from tokenmill.data.entries import Entry
from tokenmill.data.pieces import text_size
from tokenmill.data.records import Passage, Problem
from tokenmill.data.rows import TokenRows
from tokenmill.data.tally import Tally
from tokenmill.errors import UserError
from tokenmill.storage import Location
from tokenmill.text.bulk import BulkEncoder
from tokenmill.text.chat import ChatRenderer
from tokenmill.text.chat_tokens import EncodedChat, WrittenChat, encode_chats
from tokenmill.text.templates import with_chat_template
from tokenmill.text.tokenizer import Tokenizer

BYTES_PER_TOKEN = 4  # a guess
# Some templates print the date, and shards must not depend on it.
_TEMPLATE_DATE = datetime.datetime(2025, 1, 1)


def stable_renderer(tokenizer: Tokenizer) -> ChatRenderer:
    return ChatRenderer(with_chat_template(tokenizer), lambda: _TEMPLATE_DATE)


class Tokenized(NamedTuple):
    rows: TokenRows
    identities: list[np.ndarray]  # for each row, the tokens that decide its split
    sizes: np.ndarray  # for each row, the tokens of its whole document, or a guess


class DocumentEncoder:
    def __init__(self, tokenizer: Tokenizer, max_tokens: int | None) -> None:
        self.tokenizer, self._max_tokens = tokenizer, max_tokens

    def encode(self, group: Sequence[Entry], tally: Tally) -> Tokenized:
        """The group is of one kind. A pair gives two rows, the chosen one first."""
        if isinstance(group[0].document, Passage):
            return self._texts(group, tally)
        return self._chats(group, tally)

    @functools.cached_property
    def _bulk(self) -> BulkEncoder:
        return BulkEncoder(self.tokenizer)

    @functools.cached_property
    def _renderer(self) -> ChatRenderer:
        return stable_renderer(self.tokenizer)

    def _texts(self, group: Sequence[Entry], tally: Tally) -> Tokenized:
        if self._max_tokens:
            group = [entry for entry in group if cast(Passage, entry.document).first]
        passages = [cast(Passage, entry.document) for entry in group]
        texts = [passage.text for passage in passages]
        first = np.array([passage.first for passage in passages], bool)
        last = np.array([passage.last for passage in passages], bool)
        rows = self._framed(TokenRows(*self._bulk.encode(texts)), first, last)
        if self._max_tokens:
            cut = (rows.lengths > self._max_tokens) | ~last
            tally.counts["truncated_documents"] += int(cut.sum())
            rows, last = rows.divide(np.minimum(rows.lengths, self._max_tokens))[0], first
        tally.counts["documents"] += int(first.sum())
        tally.counts["text_bytes"] += sum(map(_size, texts))
        spans = itertools.pairwise(rows.offsets.tolist())
        identities, sizes = [rows.ids[start:end] for start, end in spans], rows.lengths.copy()
        for row in np.flatnonzero(~(first & last)).tolist():
            identities[row], sizes[row] = _whole_file(group[row].place.file)
        return Tokenized(rows, identities, sizes)

    def _framed(self, rows: TokenRows, first: np.ndarray, last: np.ndarray) -> TokenRows:
        """With the start and end tokens around each document."""
        opening, offsets = self.tokenizer.bos_ids, rows.offsets
        places = np.concatenate([offsets[1:][last], offsets[:-1][first].repeat(len(opening))])
        added = [self.tokenizer.eos_id] * int(last.sum()) + opening * int(first.sum())
        # Insertions at one place keep their order, so an end comes before the next start.
        return TokenRows(
            np.insert(rows.ids, places, added), rows.lengths + first * len(opening) + last
        )

    def _chats(self, group: Sequence[Entry], tally: Tally) -> Tokenized:
        limit, written = self._max_tokens, list(self._written(group, tally))
        encoded = encode_chats(self._bulk, [side for _, sides in written for side in sides])
        kept: list[EncodedChat] = []
        identities: list[np.ndarray] = []
        for text, own in written:
            sides = list(itertools.islice(encoded, len(own)))
            short = [EncodedChat(side.ids[:limit], side.loss_mask[:limit]) for side in sides]
            if not all(any(side.loss_mask) for side in short):
                tally.counts["overlong_prompts"] += 1
            elif len(short) == 2 and short[0] == short[1]:
                tally.counts["identical_pairs"] += 1
            else:
                tally.counts["truncated_documents"] += short != sides
                tally.counts.update(documents=1, text_bytes=_size(text))
                kept += short
                identities += [_last_prompt(short[0])] * len(short)
        rows = TokenRows(
            np.fromiter(itertools.chain.from_iterable(chat.ids for chat in kept), np.uint32),
            np.array([len(chat.ids) for chat in kept], np.int64),
            np.fromiter(itertools.chain.from_iterable(chat.loss_mask for chat in kept), bool),
        )
        return Tokenized(rows, identities, rows.lengths)

    def _written(
        self, group: Sequence[Entry], tally: Tally
    ) -> Iterator[tuple[str, list[WrittenChat]]]:
        for place, number, document, text in group:
            chats = document if isinstance(document, Pair) else [cast(Chat, document)]
            try:
                yield text, [_learnable(self._renderer, chat) for chat in chats]
            except UserError as error:
                tally.bad_row(Problem(place, number, str(error)))


def _whole_file(file: Location) -> tuple[np.ndarray, int]:
    """An identity and a size that all passages of a document share, whoever reads them."""
    with open_bytes(file) as stream:
        opening = np.frombuffer(stream.read(1 << 18), np.uint8)
    return opening, text_size(file, file.info().size) // BYTES_PER_TOKEN


def _learnable(renderer: ChatRenderer, chat: Chat) -> WrittenChat:
    if chat.messages:
        written = renderer.write(chat.messages, False, chat.tools, chat.unlearned)
        if written.by_assistant.any():
            return written
    raise UserError("it has no assistant text to learn from")


def _last_prompt(chat: EncodedChat) -> np.ndarray:
    """So that all answers to one prompt fall on one side of the validation split."""
    backwards = [*reversed(chat.loss_mask), False]
    answer = backwards.index(False, backwards.index(True))
    return np.array(chat.ids[: len(chat.ids) - answer], np.uint32)


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())
