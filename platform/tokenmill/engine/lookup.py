"""Guesses that a text goes on as it did the last time it ended the same way."""

import sys
from collections.abc import Iterator, Mapping
from weakref import WeakKeyDictionary

from tokenmill.engine.request import Request

_LONGEST_SEARCH = 8
_FIRST_ODDS = (0.0, 0.15, 0.35, 0.6, 0.8)  # after a match of 0, 1, 2 to 3, 4 to 7, or more tokens
_LEARNING_RATE = 0.1


def _band(length: int) -> int:
    return min(length, _LONGEST_SEARCH).bit_length()


def _as_text(token: int) -> str:
    return chr(token % sys.maxunicode)


class _Match:
    """The last `length` tokens also stood just before `source`."""

    source: int
    length: int

    def __init__(self, tokens: list[int]) -> None:
        self._text = "".join(map(_as_text, tokens))  # for the speed of `rfind`
        self.odds = list(_FIRST_ODDS)
        self._search()

    def follow(self, tokens: list[int]) -> None:
        """Learns from every guess, drafted or not, so it notices when drafts would pay again."""
        for token in tokens[len(self._text) :]:
            self._text += _as_text(token)
            right, band = self.length > 0 and tokens[self.source] == token, _band(self.length)
            self.odds[band] += _LEARNING_RATE * (right - self.odds[band])
            if right:
                self.source, self.length = self.source + 1, self.length + 1
            else:
                self._search()

    def _search(self) -> None:
        self.source = self.length = 0
        for length in range(1, _LONGEST_SEARCH + 1):
            start = self._text.rfind(self._text[-length:], 0, -1)
            if start < 0:
                break
            self.source, self.length = start + length, length


class PromptLookup:
    cost = 0.0

    def __init__(self) -> None:
        self._matches: WeakKeyDictionary[Request, _Match] = WeakKeyDictionary()

    def odds(self, request: Request) -> Iterator[float]:
        if (match := self._matches.get(request)) is None:
            match = self._matches[request] = _Match(request.tokens)
        match.follow(request.tokens)
        for ahead in range(len(request.tokens) - match.source if match.length else 0):
            yield match.odds[_band(match.length + ahead)]

    def draft(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        sources = ((r, self._matches[r].source, count) for r, count in counts.items())
        return {r: r.tokens[source : source + count] for r, source, count in sources}
