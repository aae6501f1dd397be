"""What the API front asks of the engines, whether they are in this process or on other nodes."""

from collections.abc import AsyncGenerator
from typing import NamedTuple, Protocol

from tokenmill.engine.request import FinishReason, SamplingParams


class TokenChunk(NamedTuple):
    tokens: list[int]
    finish_reason: FinishReason | None


class Backend(Protocol):
    def generate(
        self, prompt: list[int], params: SamplingParams, eager: bool
    ) -> AsyncGenerator[TokenChunk, None]:
        """Chunks as they come if `eager`, or else one at the end. Closing it ends the request."""

    async def is_ready(self) -> bool: ...
