"""Puts the parts of a row together as a chat, or as a preference pair."""

import re
from typing import Any, NamedTuple

from pydantic_core import from_json

from tokenmill.data.decoding import NOT_TEXT, undecoded_at
from tokenmill.data.fields import NAMES
from tokenmill.data.options import Part
from tokenmill.data.records import BadRow, strings_in
from tokenmill.text.messages import Message, read_messages, read_tools
from tokenmill.text.tools import Json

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


def conversation_in(row: dict[str, Any]) -> Chat:
    """A row's prompt or messages, under their usual names. It need not have an answer."""
    opening: tuple[Part, ...] = ("messages", "system", "history", "prompt", "input", "tools")
    named = {part: [row[name] for name in NAMES[part] if name in row] for part in opening}
    return chat_of({part: values[0] for part, values in named.items() if values})


def chat_of(parts: dict[Part, Any]) -> Chat:
    tools, turns = _tools_and_opening(parts)
    return _chat(_answered(turns, parts["completion"]) if "completion" in parts else turns, tools)


def pair_of(parts: dict[Part, Any]) -> Pair:
    tools, opening = _tools_and_opening(parts)
    if missing := {"chosen", "rejected"} - parts.keys():
        raise BadRow(f"it is a pair without its {missing.pop()} answer")
    sides = [_answered(opening, parts[side]) for side in ("chosen", "rejected")]
    differing = (n for n, (a, b) in enumerate(zip(*sides, strict=False)) if a != b)
    shared = next(differing, min(map(len, sides)) - (sides[0] == sides[1]))
    if not shared:
        raise BadRow("its two conversations begin differently, so they share no prompt")
    return Pair(*(_chat(turns, tools, context=shared) for turns in sides))


def _tools_and_opening(parts: dict[Part, Any]) -> tuple[list[Json], list[Any]]:
    if undecoded_at("".join(strings_in(parts))) is not None:
        raise BadRow(NOT_TEXT)
    return read_tools(parts.get("tools")), _opening(parts)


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
        if extra := text_in(parts.get("input", ""), "input", numbers=True):
            if turns and isinstance(parts["prompt"], list):
                raise BadRow("it has an input beside a prompt that is a list of messages")
            asked = [turn["content"] for turn in turns]
            turns = _turns("\n\n".join(filter(str.strip, [*asked, extra])), "user")
        turns = _history(parts.get("history")) + turns
    system = text_in(parts.get("system", ""), "system")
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
    if isinstance(value, list) and not (role and value and are_strings(value)):
        return value
    return [{"role": role, "content": text_in(value, f"{role or 'first'} message", numbers=True)}]


def text_in(value: Any, name: str, numbers: bool = False) -> str:
    """A list of strings is lines of one text."""
    if type(value) is not str:
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        elif are_strings(value):
            value = "\n".join(value)
        elif numbers and type(value) in (int, float):
            value = str(value)
        else:
            remedy = f". To ignore it, add --map {name}=" if name in ("input", "system") else ""
            raise BadRow(f"its {name} is not text, but {str(value)[:40]}{remedy}")
    if undecoded_at(value) is not None:
        raise BadRow(NOT_TEXT)
    return value


def are_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _json(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        raise BadRow(
            f"messages in a string must be JSON, not as Python prints them: {error}"
        ) from None
