"""How tasks are put to a model: the options of `eval`, and the keys under `eval:`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

KindName = Literal[
    "text",
    "choice",
    "cloze",
    "exact",
    "number",
    "facts",
    "rules",
    "schema",
    "tools",
    "code",
    "rubric",
    "needle",
    "replies",
]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: KindName | None = None  # None: told from each file
    limit: PositiveInt | None = None
    shots: Annotated[NonNegativeInt, Field(le=100)] = 0
    chat: bool | None = None  # None: for a model that is an assistant
    max_tokens: PositiveInt | None = None  # None: as suits the kind
    window: Annotated[int, Field(ge=2)] = 2048
    encoding: str | None = None
