"""A Hugging Face tokenizer folder: ours, or a model's."""

import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tokenizers

from tokenmill.errors import UserError
from tokenmill.storage import Location

FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
PASSAGE_CHARACTERS = 32_768
_WORD_END = re.compile(r"(?<=\S)\s")
# Byte-level vocabularies show a printable byte as itself, and the others in order from U+0100.
_ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_BYTE_OF = dict(
    zip(_ALPHABET, sorted(range(256), key=lambda byte: chr(byte) not in _ALPHABET), strict=True)
)


class Tokenizer:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = dict(files)
        self._settings: dict[str, Any] = json.loads(files.get("tokenizer_config.json", b"{}"))
        self.backend = self._parse()
        self.vocab_size: int = max(self.backend.get_vocab().values()) + 1
        added = self._added = self.backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {i: t.content for i, t in added.items() if t.special}

    @staticmethod
    def load(folder: Location) -> "Tokenizer":
        files = {name: (folder / name).read() for name in FILES if (folder / name).exists()}
        if FILES[0] not in files:
            raise UserError(f"{folder} has no tokenizer.json: name a model or tokenizer folder")
        try:
            return Tokenizer(files)
        except ValueError as error:
            raise UserError(f"the tokenizer in {folder} is damaged: {error}") from None

    def save(self, folder: Location) -> None:
        for name in FILES:
            if name in self.files:
                (folder / name).write(self.files[name])
            else:
                (folder / name).delete()

    def _parse(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_buffer(self.files["tokenizer.json"])
        backend.no_truncation()
        backend.no_padding()
        return backend

    @functools.cached_property
    def literal(self) -> tokenizers.Tokenizer:
        """A backend to which special-token strings are text."""
        backend = self._parse()
        backend.encode_special_tokens = True
        return backend

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.files["tokenizer.json"]).hexdigest()[:32]

    def same_ids_as(self, other: "Tokenizer") -> bool:
        """Also when another library has saved one of them in its own way."""
        return self.backend.get_vocab() == other.backend.get_vocab()

    @property
    def chat_template(self) -> str | None:
        if "chat_template.jinja" in self.files:
            return self.files["chat_template.jinja"].decode()
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}.get("default")
        return template

    @functools.cached_property
    def special_ids(self) -> dict[str, int]:
        return {text: token for token, text in self.special_tokens.items()}

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @functools.cached_property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like."""
        return {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self._settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }

    @functools.cached_property
    def eos_id(self) -> int:
        # GPT-2's folder names no tokens.
        eos_id = self.backend.token_to_id(self.named_tokens.get("eos_token", "<|endoftext|>"))
        if eos_id is None:
            raise UserError(
                "the tokenizer has no end token: set eos_token in tokenizer_config.json"
            )
        return eos_id

    @functools.cached_property
    def bos_ids(self) -> list[int]:
        """What the tokenizer puts before a text. Often nothing."""
        probe = self.backend.encode("a")
        return probe.ids[: probe.special_tokens_mask.index(0)]

    def as_prompt(self, ids: list[int]) -> list[int]:
        """With what goes before a text. An empty prompt starts a new document."""
        return self.bos_ids + ids or [self.eos_id]

    def encode_prompt(self, text: str) -> list[int]:
        """A raw prompt, in which special tokens count."""
        # The batch call releases the GIL.
        ids = self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        start = len(self.bos_ids)
        return self.as_prompt(ids[start:] if ids[:start] == self.bos_ids else ids)

    def encode_literal(self, text: str) -> tokenizers.Encoding:
        return self.literal.encode_batch([text], add_special_tokens=False)[0]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=not keep_special)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which may be part of a character."""
        piece = self.backend.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
            return bytes(map(_BYTE_OF.__getitem__, piece))
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        return piece.replace("▁", " ").encode()


def word_ends(text: str) -> Iterator[int]:
    """Places to cut a long text, about a passage apart."""
    at = 0
    while match := _WORD_END.search(text, at + PASSAGE_CHARACTERS):
        at = match.start()
        yield at
