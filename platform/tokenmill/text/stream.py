"""Turns generated tokens into text as they come."""

import functools
from collections.abc import Sequence

from tokenmill.engine.request import FinishReason
from tokenmill.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 4
_MAX_UNDECODED = 64


class TextStream:
    """Holds back half-finished characters, and text that may yet become a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        keep_special: bool = False,
    ) -> None:
        self._text_of = functools.partial(tokenizer.decode, keep_special=keep_special)
        self._stop, self._special = stop, tokenizer.special_tokens
        # Some tokenizers decode a token differently at the start of a text, so each is decoded
        # after the ones before it.
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        if tokenizer.decode(self._context).endswith("\ufffd"):
            self._context = []
        self._undecoded: list[int] = []
        self._held = ""
        self.tokens = 0
        self.finish_reason: FinishReason | None = None

    def add(self, tokens: Sequence[int], finish_reason: FinishReason | None) -> str:
        """The text that is now certain. Tokens after a stop string are not counted."""
        for index, token in enumerate(tokens, start=1):
            if self.finish_reason:
                break
            self.tokens += 1
            # The token that ended the answer counts, but is not part of its text.
            if self._special.get(token) in self._stop:  # which decoding would hide
                self.finish_reason = "stop"
                self._decode(force=True)
            elif not (finish_reason == "stop" and index == len(tokens)):
                self._undecoded.append(token)
                self._decode(force=False)
        if finish_reason and not self.finish_reason:
            self.finish_reason = finish_reason
            self._decode(force=True)
        certain = len(self._held) - unfinished_ending(
            self._held, () if self.finish_reason else self._stop
        )
        text, self._held = self._held[:certain], self._held[certain:]
        return text

    def _decode(self, force: bool) -> None:
        decode = self._text_of
        text = decode(self._context + self._undecoded)[len(decode(self._context)) :]
        # A real U+FFFD ends no character, so the wait has a limit.
        if text.endswith("\ufffd") and not force and len(self._undecoded) < _MAX_UNDECODED:
            return
        if text:
            self._context = self._undecoded
        self._undecoded = []
        self._held += text
        if found := [self._held.index(stop) for stop in self._stop if stop in self._held]:
            self._held, self.finish_reason = self._held[: min(found)], "stop"


def unfinished_ending(text: str, wholes: Sequence[str]) -> int:
    """The length of the longest ending of `text` that begins one of `wholes`."""
    return max(
        (
            length
            for whole in wholes
            for length in range(1, min(len(whole), len(text) + 1))
            if text.endswith(whole[:length])
        ),
        default=0,
    )
