"""Turns records into what is trained on: texts, chats and preference pairs."""

import functools
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from tokenmill.data.decoding import NOT_TEXT, undecoded_at
from tokenmill.data.fields import NAMES, NoShape, Shape, find_shape, plain_name
from tokenmill.data.options import Part, ReadOptions
from tokenmill.data.readers import nested_rows
from tokenmill.data.records import BadRow, Passage, Unreadable
from tokenmill.errors import UserError
from tokenmill.text.messages import Message, read_messages, read_tools
from tokenmill.text.tools import Json, call_text

PLAIN_TEXT = "text from text files"
# A table's cell can hold messages only as JSON text.
_WRITTEN_MESSAGES = re.compile(
    r"""\s*\[\s*\{.*?["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.S
)
_TRANSCRIPT = re.compile(r"(\n\n)?Human:.*?\n\nAssistant:", re.S)
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Json]
    unlearned: frozenset[int]  # messages that are only context


class Pair(NamedTuple):
    chosen: Chat
    rejected: Chat


Document = Passage | Chat | Pair


def document_text(document: Document) -> str:
    """Without system messages, which many rows share."""
    if isinstance(document, Passage):
        return document.text
    if isinstance(document, Chat):
        return "\n".join(_said(m) for m in document.messages if m.role != "system")
    return f"{document_text(document.chosen)}\n{_said(document.rejected.messages[-1])}"


def conversation_in(row: dict[str, Any]) -> Chat:
    """A row's prompt or messages, under their usual names. It need not have an answer."""
    opening: tuple[Part, ...] = ("messages", "system", "history", "prompt", "input", "tools")
    named = {part: [row[name] for name in NAMES[part] if name in row] for part in opening}
    parts = {part: values[0] for part, values in named.items() if values}
    if undecoded_at("".join(strings_in(parts))) is not None:
        raise BadRow(NOT_TEXT)
    return _chat(_opening(parts), read_tools(parts.get("tools")))


def _said(message: Message) -> str:
    calls = [call_text(**call["function"]) for call in getattr(message, "tool_calls", ())]
    return "\n".join([message.content, *calls])


class DocumentParser:
    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._shape = functools.lru_cache(1024)(functools.partial(find_shape, options=options))

    def parse(self, value: Any) -> tuple[Document, str]:
        """A record's document, and the description of its shape."""
        if isinstance(value, Passage):
            if self._options.kind not in (None, "text"):
                raise BadRow(f"a text file holds no {self._options.kind}")
            return value, PLAIN_TEXT
        if isinstance(value, Unreadable):
            raise BadRow(value.reason)
        row = _as_row(value)
        try:
            if None in row.values() and (field := self._null_text(row)):
                return Passage(""), f"text from {plain_name(field)}"
            shape = self.shape_of(row)
            return _document(row, shape, self._options.map), shape.description
        except (BadRow, UserError) as error:
            if _is_whole_table(row):
                raise BadRow('it holds a whole table: save that with orient="records"') from None
            remedy = f". {self._remedy(row)}" if isinstance(error, NoShape) else ""
            raise BadRow(f"{error}{remedy}") from None

    def _null_text(self, row: dict[str, Any]) -> str | None:
        """The field that would hold its text, if that is null and the row is nothing else."""
        mapped = self._options.map.get("text")
        field = mapped or next((name for name in NAMES["text"] if name in row), "")
        if row.get(field, "") is not None or self._options.kind not in (None, "text"):
            return None
        if mapped:
            return field
        try:
            other = self.shape_of(row)
        except NoShape:
            return field
        if other.kind != "text":
            return None
        choice = f"{field}, which is null, or {other.fields['text']}"
        raise BadRow(f"its text could be {choice}. Choose with --map text={field}")

    def shape_of(self, row: dict[str, Any]) -> Shape:
        return self._shape(tuple(name for name, value in row.items() if value is not None))

    def _remedy(self, row: dict[str, Any]) -> str:
        """Looks inside the row for options that would work."""
        places = [("", row), *_nested_places(row, "")]
        above = f"{self._options.rows}." if self._options.rows else ""
        for path, inner in places[1:]:
            try:
                _document(inner, self.shape_of(inner), self._options.map)
                return f"Try --rows {above}{path}"
            except (BadRow, UserError):
                continue
        path, inner = places[-1]
        texts = [
            (len(str(value)), path, name)
            for name, value in inner.items()
            if isinstance(value, str) or (value and _are_strings(value))
        ]
        _, path, name = max(texts, default=(0, "", "FIELD"))
        rows = f"--rows {above}{path} " if path else ""
        return f"Try {rows}--map text={name}, or map others of prompt, completion and messages"


def _nested_places(row: dict[str, Any], above: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Paths to lists of objects, each with the first row that it would give."""
    for name, value in row.items():
        is_list = isinstance(value, list) and value and isinstance(value[0], dict)
        if (
            is_list
            and above.count(".") < 4
            and isinstance(inner := next(nested_rows(row, name)), dict)
        ):
            yield above + name, inner
            own = {key: inner[key] for key in value[0]}
            for path, deeper in _nested_places(own, f"{above}{name}."):
                yield path, {k: v for k, v in inner.items() if not isinstance(v, list)} | deeper


def _as_row(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, str | list):
        return {"text" if isinstance(value, str) else "messages": value}
    raise BadRow(f"a row must be an object, and this is {str(value)[:40]}")


def _is_whole_table(row: dict[str, Any]) -> bool:
    """As pandas writes one by default."""
    by_index = all(isinstance(column, dict) and "0" in column for column in row.values())
    return bool(row) and (by_index or {"columns", "data"} <= row.keys())


def _check_single(value: Any, part: Part, field: str) -> None:
    """Several strings may be lines, or rows, or alternatives."""
    if _are_strings(value) and len(value) > 1 and part not in ("messages", "tools", "history"):
        raise BadRow(
            f"its {field} is a list. Add --map {part}={field} to join its lines, "
            f"--map {part}={field}.0 to take the first, or --rows {field} if each is a row"
        )


def _document(row: dict[str, Any], shape: Shape, mapped: Container[Part]) -> Document:
    if shape.kind == "text":
        field = shape.fields["text"]
        value = row[field] if field in row else _at_path(row, field)
        if isinstance(value, dict | list):
            if not _are_strings(value):
                raise NoShape(f"its {field} is nested, not text. Its fields are {', '.join(row)}")
            if "text" not in mapped:
                _check_single(value, "text", field)
        return Passage(_text(value, field))
    parts = {part: _at_path(row, path) for part, path in shape.fields.items()}
    for part, value in parts.items():
        if part not in mapped:
            _check_single(value, part, shape.fields[part])
    if undecoded_at("".join(strings_in(parts))) is not None:
        raise BadRow(NOT_TEXT)
    tools, opening = read_tools(parts.get("tools")), _opening(parts)
    if shape.kind == "chat":
        if "completion" in parts:
            return _chat(_answered(opening, parts["completion"]), tools)
        return _chat(opening, tools)
    if missing := {"chosen", "rejected"} - parts.keys():
        raise BadRow(f"it is a pair without its {missing.pop()} answer")
    sides = [_answered(opening, parts[side]) for side in ("chosen", "rejected")]
    differing = (n for n, (a, b) in enumerate(zip(*sides, strict=False)) if a != b)
    shared = next(differing, min(map(len, sides)) - (sides[0] == sides[1]))
    if not shared:
        raise BadRow("its two conversations begin differently, so they share no prompt")
    return Pair(*(_chat(turns, tools, context=shared) for turns in sides))


def _chat(turns: list[Any], tools: list[Json], context: int = 0) -> Chat:
    messages = read_messages(turns)
    unweighted = [number for number, turn in enumerate(turns) if turn.get("weight") == 0]
    return Chat(messages, tools, frozenset([*range(context), *unweighted]))


def _opening(parts: dict[Part, Any]) -> list[Any]:
    """The turns before the answer. With `messages`, that is all of them."""
    if "messages" in parts:
        turns = _turns(parts["messages"], None)
    else:
        turns = _turns(parts.get("prompt", []), "user")
        if extra := _text(parts.get("input", ""), "input", numbers=True):
            if turns and isinstance(parts["prompt"], list):
                raise BadRow("it has an input beside a prompt that is a list of messages")
            asked = [turn["content"] for turn in turns]
            turns = _turns("\n\n".join(filter(str.strip, [*asked, extra])), "user")
        turns = _history(parts.get("history")) + turns
    system = _text(parts.get("system", ""), "system")
    if system and not (turns and read_messages(turns[:1]) == [Message("system", system)]):
        turns = [{"role": "system", "content": system}, *turns]
    return turns


def _history(history: Any) -> list[Any]:
    """Earlier [question, answer] pairs, or messages."""
    history = _json(history) if isinstance(history, str) and history else history or []
    if not isinstance(history, list):
        raise BadRow("its history is not a list")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return history
    return [t for pair in history for t in _turns(pair[0], "user") + _turns(pair[1], "assistant")]


def _answered(opening: list[Any], answer: Any) -> list[Any]:
    """The answer may be a whole conversation, which repeats the prompt."""
    before = read_messages(opening)
    asked = [m.content.strip() for m in before if m.role == "user" and m.content.strip()]
    turns = _turns(answer, "assistant")
    if isinstance(answer, str) and _TRANSCRIPT.match(answer):
        _, *found = _TRANSCRIPT_TURN.split(answer)
        if not asked or asked[-1] in map(str.strip, found):  # or the answer is itself a dialogue
            turns = [
                {"role": r, "content": c} for r, c in zip(found[::2], found[1::2], strict=True)
            ]
    said = read_messages(turns[:1])
    if not said or said[0].role == "assistant" or (before and before[-1].role == "assistant"):
        if not opening:
            raise BadRow("its answer has no prompt: name that with --map prompt=FIELD")
        return opening + turns
    if asked and not any(asked[-1] in message.content for message in read_messages(turns)):
        raise BadRow("its conversation lacks its prompt. To ignore that, add --map prompt=")
    has_system = before and before[0].role == "system" != said[0].role
    return opening[:1] + turns if has_system else turns


def _turns(value: Any, role: str | None) -> list[Any]:
    """Messages, one message, or the text of one message with that role."""
    if isinstance(value, str) and (role is None or _WRITTEN_MESSAGES.match(value)):
        value = _json(value)
    if isinstance(value, dict):
        return [value]
    if isinstance(value, list) and not (role and value and _are_strings(value)):
        return value
    return [{"role": role, "content": _text(value, f"{role or 'first'} message", numbers=True)}]


def _text(value: Any, name: str, numbers: bool = False) -> str:
    """A list of strings is lines of one text."""
    if type(value) is not str:
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        elif _are_strings(value):
            value = "\n".join(value)
        elif numbers and type(value) in (int, float):
            value = str(value)
        else:
            remedy = f". To ignore it, add --map {name}=" if name in ("input", "system") else ""
            raise BadRow(f"its {name} is not text, but {str(value)[:40]}{remedy}")
    if undecoded_at(value) is not None:
        raise BadRow(NOT_TEXT)
    return value


def _are_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _json(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        raise BadRow(
            f"messages in a string must be JSON, not as Python prints them: {error}"
        ) from None


def _at_path(row: dict[str, Any], path: str) -> Any:
    """A field by its name, or by a path such as answers.0.text."""
    value: Any = row
    for step in [path] if path in row else path.split("."):
        if isinstance(value, list):
            value = value[int(step)] if step.isdecimal() and int(step) < len(value) else None
        elif isinstance(value, dict):
            same = (v for name, v in value.items() if plain_name(name) == plain_name(step))
            value = value[step] if step in value else next(same, None)
        else:
            value = None
    if value is None:
        raise BadRow(f"it has no {path}. Its fields are {', '.join(row)}")
    return value


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | Sequence) and not isinstance(value, bytes):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
