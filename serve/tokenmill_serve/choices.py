"""Turns the engine's outputs for one order into pieces of text."""

import time
from collections.abc import Sequence

from tokenmill.engine.request import Output, Request, Score
from tokenmill.text.stream import TextStream
from tokenmill.text.tokenizer import Tokenizer
from tokenmill_serve.backend import Order, Piece, Progress


class _Choice:
    def __init__(self, number: int, request: Request, stream: TextStream) -> None:
        self.number, self.request, self.stream = number, request, stream
        self._text, self._has_news = "", False
        self._scores: list[Score] = []
        if request.finish_reason:  # it asked for no output
            self.stream.finish_reason, self._has_news = request.finish_reason, True

    def add(self, output: Output) -> None:
        if self.stream.finish_reason:
            return
        generated = [output.token] if output.position >= self.request.prompt_length else []
        self._text += self.stream.add(generated, output.finish_reason)
        self._scores += [output.score] if output.score else []
        self._has_news = True
        if output.finish_reason and self.request.matcher:
            self.request.matcher.check()

    def take(self) -> list[Piece]:
        if not self._has_news:
            return []
        piece = Piece(self.number, self._text, self._scores, self.stream.finish_reason)
        self._text, self._scores, self._has_news = "", [], False
        return [piece]


class Choices:
    def __init__(self, order: Order, requests: Sequence[Request], tokenizer: Tokenizer) -> None:
        self._first_output: float | None = None
        self._firsts = requests[:: order.params.n]
        self._choices = {
            r: _Choice(number, r, TextStream(tokenizer, r.tokens, order.stop, order.has_tools))
            for number, r in enumerate(requests)
        }

    @property
    def done(self) -> bool:
        return all(choice.stream.finish_reason for choice in self._choices.values())

    def add(self, outputs: Sequence[Output]) -> list[Request]:
        """Returns the requests that a stop string has ended, which the engine cannot see."""
        self._first_output = self._first_output or time.monotonic()
        for output in outputs:
            self._choices[output.request].add(output)
        touched = {output.request for output in outputs}
        return [r for r in touched if self._choices[r].stream.finish_reason and not r.ended]

    def take(self) -> Progress:
        choices = self._choices.values()
        return Progress(
            [piece for choice in choices for piece in choice.take()],
            sum(choice.stream.tokens for choice in choices),
            sum(request.cached or 0 for request in self._firsts),
            time.monotonic() - self._first_output if self._first_output else 0,
            self.done,
        )
