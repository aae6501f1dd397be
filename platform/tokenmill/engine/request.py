"""What goes into the engine and what comes out."""

import random
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

FinishReason = Literal["stop", "length"]


class SamplingParams(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: Annotated[int, Field(ge=1)] | None = None  # None: until the context is full
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] = 0  # 0 or -1: all
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    ignore_eos: bool = False


@dataclass(eq=False)
class Request:
    """It has `len(tokens)` tokens, of which `computed` are in the cache."""

    tokens: list[int]
    params: SamplingParams
    max_length: int
    stop_tokens: frozenset[int]
    computed: int = 0
    blocks: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Its own stream, so a seeded answer does not depend on its neighbours. Seeded by text,
        # because an int and its negative would give the same stream.
        self.random = random.Random(None if self.params.seed is None else str(self.params.seed))

    @property
    def finish_reason(self) -> FinishReason | None:
        """After a token has been generated."""
        if self.tokens[-1] in self.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.max_length else None


class Output(NamedTuple):
    request: Request
    token: int
    finish_reason: FinishReason | None
