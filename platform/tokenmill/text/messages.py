"""Reads conversations as OpenAI's API and ShareGPT write them."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import from_json

from tokenmill.errors import UserError
from tokenmill.text.tools import Json

Role = Literal["system", "user", "assistant", "tool"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation"], "tool"),
}
_THOUGHTS = ("reasoning", "reasoning_content", "thinking")


@dataclass(frozen=True)
class Message:
    role: Role
    content: str


@dataclass(frozen=True)
class CallingMessage(Message):
    tool_calls: list[Json]  # each {"type": "function", "function": {"name", "arguments"}}


def read_messages(turns: Sequence[Any]) -> list[Message]:
    if not all(isinstance(turn, dict) for turn in turns):
        raise UserError("each message must be an object with `role` and `content`")
    messages = list(map(_message, turns))
    ordered: list[Message] = []
    ids: list[Any] = []
    pairs = zip(messages, turns, strict=True)
    for are_results, group in itertools.groupby(pairs, lambda pair: pair[0].role == "tool"):
        run = list(group)
        # A model sees no ids, so it pairs results with calls by their order.
        if are_results and any(turn.get("tool_call_id") is not None for _, turn in run):
            if any(turn.get("tool_call_id") not in ids for _, turn in run):
                raise UserError("a tool's result must follow the call that its tool_call_id names")
            run.sort(key=lambda pair: ids.index(pair[1]["tool_call_id"]))
        ordered += [message for message, _ in run]
        ids = [call.get("id") for call in _listed(run[-1][1].get("tool_calls"))]
    return ordered


def read_tools(tools: Any) -> list[Json]:
    """Bare functions are wrapped as OpenAI's tools are."""
    return [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in _listed(tools)
    ]


def _message(turn: Json) -> Message:
    speaker = str(turn.get("role") or turn.get("from")).lower()
    if speaker not in _ROLES:
        raise UserError(f"a message's role is {speaker}, not system, user, assistant or tool")
    if thoughts := [key for key in _THOUGHTS if turn.get(key)]:
        raise UserError(f"a message's {thoughts[0]} would be lost: put it in the content")
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = None, content
    if not (calls := _listed(calls)):
        return Message(_ROLES[speaker], _text(content))
    if _ROLES[speaker] != "assistant":
        raise UserError("only the assistant's messages have tool_calls")
    return CallingMessage("assistant", _text(content or ""), list(map(_call, calls)))


def _text(content: Any) -> str:
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(part, str) for part in parts):
            return "\n".join(parts)  # type: ignore[arg-type]
    if not isinstance(content, str):
        raise UserError("a message's content must be text")
    return content


def _call(call: Json) -> Json:
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError("a tool call needs a function's name")
    arguments = _parsed(function.get("arguments") or {}, "a tool call's arguments are")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _listed(value: Any) -> list[Json]:
    """Tools or calls: one or several, as objects or as JSON text."""
    value = _parsed(value or [], "tools or tool_calls are")
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise UserError("tools and tool_calls must be JSON objects")
    return items


def _parsed(value: Any, subject: str) -> Any:
    try:
        return from_json(value if isinstance(value, str) else json.dumps(value)) if value else value
    except (ValueError, TypeError) as error:
        raise UserError(f"{subject} not valid JSON: {error}") from None
