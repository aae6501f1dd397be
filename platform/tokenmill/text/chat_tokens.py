"""Turns a rendered chat into tokens, and says which of them are learned."""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.text.bulk import BulkEncoder


class WrittenChat(NamedTuple):
    """Its text, and who wrote each character."""

    text: str
    in_message: np.ndarray
    by_assistant: np.ndarray


class EncodedChat(NamedTuple):
    ids: list[int]
    loss_mask: list[bool]  # the assistant's tokens, and the one that ends each of its turns


def encode_chat(tokenizer: Tokenizer, chat: WrittenChat) -> EncodedChat:
    """The ids of the text, except that special-token strings in messages stay text."""
    ids, starts, ends = np.array(_tokens(tokenizer, chat), np.int64).reshape(-1, 3).T
    return _with_mask(tokenizer, chat, ids, starts, ends)


def encode_chats(bulk: "BulkEncoder", chats: Sequence[WrittenChat]) -> Iterator[EncodedChat]:
    """The same, for a corpus. Tokens are placed by their sizes, so words can be looked up."""
    tokenizer = bulk.tokenizer
    added = tokenizer.backend.get_added_tokens_decoder().values()
    if not bulk.splits_known or any(t.lstrip or t.rstrip or t.single_word for t in added):
        yield from (encode_chat(tokenizer, chat) for chat in chats)
        return
    for chat, ids in zip(chats, _bulk_ids(bulk, chats), strict=True):
        data, sizes = np.frombuffer(chat.text.encode(), np.uint8), bulk.token_sizes[ids]
        # A tokenizer may drop a byte that it lacks, or compose accents.
        if sizes.sum() != len(data) or not unicodedata.is_normalized("NFC", chat.text):
            yield encode_chat(tokenizer, chat)
            continue
        ends = sizes.cumsum()
        starts = ends - sizes
        if len(data) > len(chat.text):
            characters = (data >> 6 != 2).cumsum()  # those begun, up to each byte
            starts, ends = characters[starts] - 1, characters[ends - 1]
        yield _with_mask(tokenizer, chat, ids, starts, ends)


def _bulk_ids(bulk: "BulkEncoder", chats: Sequence[WrittenChat]) -> Iterator[np.ndarray]:
    stretches: list[str] = []
    specials: list[int] = []
    after: list[int] = []  # the stretch that each special token follows
    chat_ends: list[tuple[int, int]] = []
    for text, in_message, _ in chats:
        start, quoted = 0, in_message.tobytes()
        for found in bulk.tokenizer.special_pattern.finditer(text):
            if 1 not in quoted[found.start() : found.end()]:
                after.append(len(stretches))
                specials.append(bulk.tokenizer.special_ids[found[0]])
                stretches.append(text[start : found.start()])
                start = found.end()
        chat_ends.append((len(stretches), len(specials)))
        stretches.append(text[start:])
    ids, counts = bulk.encode(stretches)
    ends = counts.cumsum()
    ids = np.insert(ids, ends[after], specials)
    bounds = [0, *(ends[last] + inserted for last, inserted in chat_ends)]
    return (ids[start:end] for start, end in itertools.pairwise(bounds))


def _tokens(tokenizer: Tokenizer, chat: WrittenChat) -> list[tuple[int, int, int]]:
    """(id, start, end). Between the template's special tokens, nothing else is special."""
    encoding = tokenizer.backend.encode_batch([chat.text], add_special_tokens=False)[0]
    tokens: list[tuple[int, int, int]] = []
    stretch: list[tuple[int, int, int]] = []

    def close_stretch(until: int) -> None:
        if any(token in tokenizer.special_tokens for token, _, _ in stretch):
            base = tokens[-1][2] if tokens else 0
            literal = tokenizer.encode_literal(chat.text[base:until])
            pairs = zip(literal.ids, literal.offsets, strict=True)
            stretch[:] = [(token, base + start, base + end) for token, (start, end) in pairs]
        tokens.extend(stretch)
        stretch.clear()

    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        if token in tokenizer.special_tokens and not chat.in_message[start:end].any():
            close_stretch(start)
            tokens.append((token, start, end))
        else:
            stretch.append((token, start, end))
    close_stretch(len(chat.text))
    return tokens


def _with_mask(
    tokenizer: Tokenizer, chat: WrittenChat, ids: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> EncodedChat:
    (spoken,) = chat.by_assistant.nonzero()
    learned = spoken.searchsorted(ends) > spoken.searchsorted(starts)
    tokens, mask = ids.tolist(), learned.tolist()
    # A turn ends with a special token that only spaces part from the assistant's text.
    for first in ((learned[:-1] > learned[1:]).nonzero()[0] + 1).tolist():
        for index in range(first, len(tokens)):
            if learned[index]:
                break
            if not chat.text[starts[index] : ends[index]].isspace():
                if tokens[index] in tokenizer.special_tokens:
                    mask[first : index + 1] = [True] * (index + 1 - first)
                break
    return EncodedChat(tokens, mask)
