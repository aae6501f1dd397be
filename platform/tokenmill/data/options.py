"""How inputs are read and cleaned: the options of `data build`, and the keys under `data:`."""

import io
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

Kind = Literal["text", "chat", "pairs"]
Part = Literal[
    "text",
    "messages",
    "system",
    "history",
    "prompt",
    "input",
    "completion",
    "tools",
    "chosen",
    "rejected",
]


def as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


Strings = Annotated[list[str], BeforeValidator(as_list)]


def _known_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError(f"{name} is not a text encoding, such as cp1251 or shift_jis") from None
    return name


class ReadOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    kind: Kind | None = None
    map: dict[Part, str] = {}  # the field that holds each part, or "" for none
    rows: str | None = None  # a dotted path to nested rows
    split: Literal["file", "paragraph", "line"] = "file"
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    skip_bad_rows: bool = False


class BuildOptions(ReadOptions):
    validation_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.01
    dedup: Literal["off", "exact", "near"] = "off"
    exclude_overlap: Strings = []
    max_tokens: Annotated[int, Field(ge=2)] | None = None


def chosen_settings(options: ReadOptions, among: type[ReadOptions]) -> dict[str, object]:
    """For fingerprints. Defaults are left out, so that a new option outdates nothing."""
    return options.model_dump(include=set(among.model_fields), exclude_defaults=True)
