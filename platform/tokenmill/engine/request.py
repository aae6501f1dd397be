"""What goes into the engine and what comes out."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

FinishReason = Literal["stop", "length"]
Share = Annotated[float, Field(ge=0, le=1)]

PENDING = -1  # stands for a token that the device is still drawing


class SamplingParams(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: Annotated[int, Field(ge=1)] | None = None  # None: until the context is full
    n: Annotated[int, Field(ge=1, le=128)] = 1
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] = 0  # 0 or -1: all
    top_p: Share = 1.0
    min_p: Share = 0.0
    seed: int | None = None
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(max_length=256)] = ""  # other salts share no cached prefix


@dataclass(eq=False)
class Request:
    """It has `len(tokens)` tokens, of which `computed` are in the cache or on their way there."""

    tokens: list[int]
    params: SamplingParams
    max_length: int
    stop_tokens: frozenset[int]
    next_output: int  # an index of `tokens`. It lies within the prompt while that is being scored
    key: int = 0  # with a position, this decides a draw, whatever else is in the batch
    choice: int = 0
    scored: bool = False
    computed: int = 0
    cached: int | None = None  # how many of the prompt's tokens were found in the cache
    ended: bool = False
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of its full blocks

    @property
    def finish_reason(self) -> FinishReason | None:
        """After an output."""
        if self.tokens[self.next_output - 1] in self.stop_tokens:
            return "stop"
        return "length" if self.next_output >= self.max_length else None


class Chunk(NamedTuple):
    """A request's part of a step. After each of its last `picks` tokens, the next one is picked."""

    request: Request
    start: int
    tokens: list[int]
    picks: int

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def picked(self) -> range:
        """The positions of the tokens that are picked."""
        return range(self.end - self.picks + 1, self.end + 1)


class Output(NamedTuple):
    request: Request
    token: int
    finish_reason: FinishReason | None
    logprob: float | None  # if the request is scored
