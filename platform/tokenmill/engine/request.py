"""What goes into the engine and what comes out."""

import sys
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from tokenmill.engine.grammar import Matcher

FinishReason = Literal["stop", "length"]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]

PENDING = -1  # stands for a token that the device is still drawing


class SamplingParams(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: NonNegativeInt | None = None  # None: until the context is full
    n: Annotated[int, Field(ge=1, le=128)] = 1
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] = 0  # 0 or -1: all
    top_p: Share = 1.0
    min_p: Share = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[
        dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)
    ] = {}
    seed: int | None = None
    ignore_eos: bool = False
    adapter: str = ""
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
    alternatives: int | None = None  # None: no scores. Or else, how many best tokens each names
    matcher: Matcher | None = None
    computed: int = 0
    cached: int | None = None  # how many of the prompt's tokens were found in the cache
    ended: bool = False
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of its full blocks
    heir: "Request | None" = None  # takes over its blocks, and recomputes only where it differs
    shareable: int = sys.maxsize  # tokens. An heir overwrites the rest, so others must not use them

    def __post_init__(self) -> None:
        self.prompt_length, params = len(self.tokens), self.params
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty - 1
        # Then its logits depend on its last token, which can be neither pending nor a guess.
        self.steered = bool(self.matcher or params.logit_bias or any(penalties))

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.next_output > self.prompt_length and self.tokens[-1] in self.stop_tokens:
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


class Score(NamedTuple):
    """Under the model itself, before temperature, penalties and grammars."""

    token: int
    logprob: float
    best: list[tuple[int, float]]


class Output(NamedTuple):
    request: Request
    position: int
    token: int
    finish_reason: FinishReason | None
    score: Score | None
