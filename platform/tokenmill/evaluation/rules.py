"""Instructions whose keeping a program can check."""

import json
import re
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from tokenmill.data.options import Strings


class Rules(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    contains: Strings | None = None
    excludes: Strings | None = None
    starts_with: str | None = None
    ends_with: str | None = None
    matches: re.Pattern[str] | None = None
    min_words: NonNegativeInt | None = None
    max_words: NonNegativeInt | None = None
    min_sentences: NonNegativeInt | None = None
    max_sentences: NonNegativeInt | None = None
    paragraphs: NonNegativeInt | None = None
    bullets: NonNegativeInt | None = None
    lowercase: bool | None = None
    uppercase: bool | None = None
    is_json: bool | None = None

    def kept_by(self, reply: str) -> dict[str, bool]:
        """An empty reply keeps none, though it has few enough words."""
        text, given = reply.strip(), ((name, value) for name, value in self if value is not None)
        return {name: bool(text and _CHECKS[name](text, value)) for name, value in given}


def json_in(reply: str) -> Any:
    """The whole reply, which may be fenced. Raises ValueError."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    fenced = re.fullmatch(r"```\w*\n(.*)```", reply.strip(), re.S)
    try:
        return json.loads(fenced[1] if fenced else reply, parse_constant=refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _is_json(text: str) -> bool:
    try:
        json_in(text)
    except ValueError:
        return False
    return True


def _mentions(text: str, phrase: str) -> bool:
    """As whole words, in scripts that have spaces between them."""
    before, after = (
        r"\b" * bool(re.match(r"[^\W\u0e00-\U0010ffff]", c)) for c in (phrase[:1], phrase[-1:])
    )
    return bool(re.search(before + re.escape(phrase) + after, text, re.I))


def _sentences(text: str) -> int:
    parts = re.split(r"[.!?]+[\"'”)]*\s+|[\u3002\uff01\uff1f]", text)
    return sum(any(map(str.isalnum, part)) for part in parts)


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "contains": lambda text, phrases: all(_mentions(text, phrase) for phrase in phrases),
    "excludes": lambda text, phrases: not any(_mentions(text, phrase) for phrase in phrases),
    "starts_with": str.startswith,
    "ends_with": str.endswith,
    "matches": lambda text, pattern: pattern.search(text),
    "min_words": lambda text, count: len(text.split()) >= count,
    "max_words": lambda text, count: len(text.split()) <= count,
    "min_sentences": lambda text, count: _sentences(text) >= count,
    "max_sentences": lambda text, count: _sentences(text) <= count,
    "paragraphs": lambda text, count: len(re.split(r"\n\s*\n", text)) == count,
    "bullets": lambda text, count: len(re.findall(r"(?m)^ *([-*•]|\d+[.)]) ", text)) == count,
    "lowercase": lambda text, wanted: text.islower() == wanted,
    "uppercase": lambda text, wanted: text.isupper() == wanted,
    "is_json": lambda text, wanted: _is_json(text) == wanted,
}
