"""Tells a row's shape from the names of its fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenmill.data.options import Kind, Part, ReadOptions
from tokenmill.data.records import BadRow

NAMES: dict[Part, tuple[str, ...]] = {
    "text": (
        *("text", "content", "contents", "raw_content", "body", "document"),
        *("article", "story", "passage", "sentence", "code"),
    ),
    "messages": ("messages", "conversations", "conversation", "chat"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question", "query", "problem"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer", "solution", "target"),
    "tools": ("tools", "functions"),
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response"),
}
_PROMPT_PARTS: tuple[Part, ...] = ("system", "history", "prompt", "input")
_KIND_OF_PART: dict[Part, Kind] = {
    "chosen": "pairs",
    "rejected": "pairs",
    "text": "text",
    "completion": "chat",
}


class NoShape(BadRow):
    """Its fields are those of no shape."""


@dataclass(frozen=True)
class Shape:
    kind: Kind
    fields: Mapping[Part, str]  # a field's name, or a dotted path
    description: str


def plain_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def known_names(options: ReadOptions) -> set[str]:
    given = [*filter(None, options.map.values()), options.rows or "text"]
    roots = {plain_name(name) for path in given for name in (path, path.split(".")[0])}
    return roots.union(*NAMES.values())


def find_shape(names: Sequence[str], options: ReadOptions) -> Shape:
    """`names` are the fields that are not null."""
    listing = f"Its fields are {', '.join(names[:40])}" if names else "All its fields are null"
    found = _candidates(names, options.map)
    mapped = {part: path for part, path in options.map.items() if path}
    kind = options.kind or next((k for p, k in _KIND_OF_PART.items() if p in mapped), None)
    kind = kind or ("chat" if "messages" in mapped and "chosen" not in found else None)
    parts = _parts_by_kind(found, mapped)
    if kind is None and {"role", "content"} <= set(names):
        raise BadRow("it is a single message: put each chat's in one list, or add --kind text")
    if kind is None and "pairs" in parts:
        kind = "pairs"
    if kind is None and "messages" in found and "text" not in map(plain_name, names):
        kind = "chat"
    if kind is None and len(parts) > 1:
        raise BadRow(f"it could be text or a chat. {listing}. Choose with --kind text or chat")
    kind = kind or next(iter(parts), None)
    if kind is None or kind not in parts:
        what = {"text": "text", "chat": "chat", "pairs": "pair", None: "text, chat or pair"}[kind]
        raise NoShape(f"it holds no {what} under the usual names. {listing}")

    fields = {}
    for part in parts[kind]:
        choices = found[part]
        if len(choices) > 1:
            raise BadRow(
                f"its {part} could be {' or '.join(choices)}. {listing}. "
                f"Choose with --map {part}={choices[0]}"
            )
        fields[part] = choices[0]
    return Shape(kind, fields, f"{kind} from {', '.join(map(plain_name, fields.values()))}")


def _candidates(names: Sequence[str], mapped: Mapping[Part, str]) -> dict[Part, list[str]]:
    taken = set(map(plain_name, mapped.values()))
    free = [name for name in names if plain_name(name) not in taken]
    found = {part: [n for n in free if plain_name(n) in usual] for part, usual in NAMES.items()}
    if "text" in found["text"]:
        found["text"] = ["text"]
    for part, path in mapped.items():
        same = [name for name in names if plain_name(name) == plain_name(path)]
        found[part] = [] if not path else [path] if path in names or not same else same
    return {part: choices for part, choices in found.items() if choices}


def _parts_by_kind(
    found: Mapping[Part, list[str]], mapped: Mapping[Part, str]
) -> dict[Kind, list[Part]]:
    def present(*parts: Part) -> list[Part]:
        return [part for part in parts if part in found]

    kinds: dict[Kind, list[Part]] = {}
    if "text" in found:
        kinds["text"] = ["text"]
    has_messages = "messages" in found and "prompt" not in mapped
    opening = present("system", "messages") if has_messages else present(*_PROMPT_PARTS)
    if has_messages:
        answer: list[Part] = ["completion"] if "completion" in mapped else []
        kinds["chat"] = opening + answer + present("tools")
    elif "completion" in mapped or ("completion" in found and present("prompt", "input")):
        kinds["chat"] = opening + present("completion", "tools")
    if present("chosen", "rejected"):
        kinds["pairs"] = opening + present("chosen", "rejected", "tools")
    return kinds
