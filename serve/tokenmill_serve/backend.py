"""What the API front asks of the engines, whether they are in this process or on other nodes."""

from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple, Protocol

from tokenmill.engine.request import FinishReason, SamplingParams, Score
from tokenmill_serve.board import Version


class Superseded(Exception):
    """The order was written for a version that has left service."""


class NotBegun(RuntimeError):
    """The replica had failed before the order came, so another can take it."""


class Order(NamedTuple):
    version: Version
    prompts: list[list[int]]
    params: SamplingParams
    stream: bool
    stop: Sequence[str] = ()
    alternatives: int | None = None  # None: no scores
    score_prompt: bool = False
    grammar: str | None = None
    has_tools: bool = False  # then the text keeps the tokens that open and close a call

    @property
    def choices(self) -> int:
        """They are numbered prompt by prompt."""
        return len(self.prompts) * self.params.n


class Piece(NamedTuple):
    """More of one choice."""

    choice: int
    text: str
    scores: list[Score]
    finish_reason: FinishReason | None


class Progress(NamedTuple):
    pieces: list[Piece]  # at most one for each choice
    tokens: int  # generated so far, over all choices
    cached_tokens: int  # of the prompts
    seconds_since_first: float  # since the first output
    done: bool


class Backend(Protocol):
    def generate(self, order: Order) -> AsyncGenerator[Progress, None]:
        """Progress as it comes for a stream, or else once. Closing it ends the order."""

    async def keep_awake(self) -> None:
        """Occupies a replica for a moment, starting one if there is none."""
