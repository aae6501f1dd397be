"""What an answer may look like, as grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

# One fixed layout. Given a choice of whitespace, small models fill their budget with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT}, ensure_ascii=False)


def regex_rule(pattern: str) -> str:
    """Each slash and line end is escaped, so the pattern cannot end its own literal."""
    escaped, parts = False, []
    for character in pattern:
        prefix = "" if escaped else "\\"
        parts.append(
            {"/": f"{prefix}/", "\n": f"{prefix}n", "\r": f"{prefix}r"}.get(character, character)
        )
        escaped = character == "\\" and not escaped
    return f"/{''.join(parts)}/"


def choice_rule(choices: Sequence[str]) -> str:
    return " | ".join(map(literal, choices))
