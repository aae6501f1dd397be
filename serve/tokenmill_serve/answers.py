"""What every kind of reply shares: tool calls read out of the text, and server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from tokenmill.engine.request import Score
from tokenmill.text.tools import CallParser, CallPart
from tokenmill_serve.backend import Order, Piece, Progress
from tokenmill_serve.errors import describe


class Delta(NamedTuple):
    """More of one choice. Outside a stream, all of it."""

    choice: int
    first: bool
    text: str
    calls: list[CallPart]
    scores: list[Score]
    finish_reason: str | None


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def event(value: dict[str, Any], name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(value)}\n\n"


class Reply(ABC):
    def __init__(self, order: Order) -> None:
        self.order, self.created = order, int(time.time())
        self.prompt_tokens = sum(map(len, order.prompts))
        self._parsers: dict[int, CallParser] = defaultdict(CallParser)
        self._begun: set[int] = set()

    @abstractmethod
    def whole(self, progress: Progress) -> dict[str, Any]: ...

    @abstractmethod
    def events(self, progress: Progress) -> str: ...

    def failure(self, error: dict[str, Any]) -> str:
        return event({"error": error})

    async def stream(self, first: Progress, rest: AsyncIterator[Progress]) -> AsyncIterator[str]:
        progress = first
        try:
            while True:
                if events := self.events(progress):
                    yield events
                if progress.done:
                    return
                progress = await anext(rest)
        except Exception as error:
            # The status has gone out, so this is the only way left to say that the text is cut.
            yield self.failure(describe(error)[1])

    def deltas(self, progress: Progress) -> list[Delta]:
        deltas = map(self._delta, progress.pieces)
        return [d for d in deltas if d.first or d.text or d.calls or d.scores or d.finish_reason]

    def _delta(self, piece: Piece) -> Delta:
        first, text = piece.choice not in self._begun, piece.text
        self._begun.add(piece.choice)
        calls: list[CallPart] = []
        reason: str | None = piece.finish_reason
        if self.order.has_tools:
            parser = self._parsers[piece.choice]
            text, calls = parser.add(text, last=reason is not None)
            if reason and parser.within_call:
                reason = "length"
            elif reason == "stop" and parser.calls:
                reason = "tool_calls"
        return Delta(piece.choice, first, text, calls, piece.scores, reason)
