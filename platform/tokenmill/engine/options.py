"""How an engine is sized."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt


class EngineOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    quantize: Literal["int8"] | None = None
    device: str | None = None  # None: a GPU if there is one
    threads: PositiveInt | None = None  # None: every core
    kv_tokens: PositiveInt | None = None  # None: from the free memory
    step_tokens: PositiveInt = 512
    max_sequences: PositiveInt = 128
