"""What the API front asks of the engines, whether they are in this process or on other nodes."""

from collections.abc import AsyncGenerator
from typing import NamedTuple, Protocol

from tokenmill.engine.request import FinishReason, SamplingParams


class Order(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    stop: list[str]
    stream: bool


class Piece(NamedTuple):
    """More of one choice's text."""

    choice: int
    text: str
    finish_reason: FinishReason | None


class Progress(NamedTuple):
    pieces: list[Piece]
    tokens: int  # generated so far, over all choices
    cached_tokens: int  # of the prompt
    done: bool


class Backend(Protocol):
    def generate(self, order: Order) -> AsyncGenerator[Progress, None]:
        """Progress as it comes for a stream, or else once. Closing it ends the order."""

    async def is_ready(self) -> bool: ...
