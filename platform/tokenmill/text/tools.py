"""Tool calls in one format: how a model is told of them, held to it, and read back.

<tool_call>
{"name": "NAME", "arguments": {...}}
</tool_call>
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenmill.text.grammars import json_rule, literal
from tokenmill.text.stream import unfinished_ending
from tokenmill.text.tokenizer import Tokenizer

Json = Mapping[str, Any]  # a message, a tool or a call, as chat templates take them

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_HEAD = re.compile(OPEN + r'\n\{"name": "([^"]+)", "arguments": ')
_TAIL = "}\n" + CLOSE  # JSON holds no raw line end, so arguments never do this
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def call_text(name: str, arguments: Any) -> str:
    return (
        f"{OPEN}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{CLOSE}"
    )


def said_in(message: Json) -> str:
    """Its content, and then each of its calls."""
    calls = [call_text(**call["function"]) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def as_plain_turns(messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """Tools, calls and results as text, for a template that lacks this format."""
    turns: list[Json] = []
    for are_results, group in itertools.groupby(messages, lambda m: m["role"] == "tool"):
        run = list(group)
        if are_results:
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            run = [{"role": "user", "content": "\n".join(results)}]
        turns += [{"role": message["role"], "content": said_in(message)} for message in run]
    if not tools:
        return turns
    described = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    prompt = (
        f"You can call these functions:\n{described}\n\nTo call one, answer like this, and its "
        f"result will come in the next message:\n{call_text('NAME', {'ARGUMENT': 'VALUE'})}"
    )
    own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, prompt])}, *turns]


def call_grammar(
    tokenizer: Tokenizer, tools: Sequence[Json], required: bool, several: bool, reply: str | None
) -> str:
    """Unless a call is `required`, the answer may be the rule `reply`, or else free text."""
    added = tokenizer.backend.get_added_tokens_decoder()
    ids = {token.content: number for number, token in added.items()}
    opening, closing = (f"<[{ids[m]}]>" if m in ids else literal(m) for m in (OPEN, CLOSE))
    functions = [tool["function"] for tool in tools]
    again = f'("\\n" {opening} call)*' if several else ""
    options = " | ".join(f"tool{number}" for number in range(len(functions)))
    rules = [f"calls: call {again}", f'call: ({options}) "}}\\n" {closing}']
    for number, function in enumerate(functions):
        head = literal(f'\n{{"name": "{function["name"]}", "arguments": ')
        schema = {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}
        rules.append(f"tool{number}: {head} {json_rule(schema)}")
    if required:
        rules.append(f"start: {opening} calls")
    elif reply:
        rules += [f"start: reply | {opening} calls", f"reply: {reply}"]
    elif OPEN in ids:
        # To llguidance, added tokens such as <think> are not text.
        plain = {n for n, token in added.items() if not token.special} - {ids[OPEN], ids.get(CLOSE)}
        more = f"(<[{','.join(map(str, plain))}]> TEXT?)*" if plain else ""
        rules.append(f"start: TEXT? {more} ({opening} calls)?")
        rules.append(f"TEXT: /(?s:.+)/ & ~/(?s:.*){OPEN}(?s:.*)/")
    else:
        rules += [
            "start: TEXT | until_call calls",
            f"until_call[lazy]: TEXT {opening}",
            "TEXT: /(?s:.*)/",
        ]
    return "\n".join(rules)


class CallPart(NamedTuple):
    number: int
    name: str | None  # in the first part of each call
    arguments: str


class CallParser:
    """Splits an answer that `call_grammar` allows into its text and its calls, as it comes."""

    def __init__(self) -> None:
        self.calls = 0
        self._held, self._in_arguments = "", False

    @property
    def within_call(self) -> bool:
        return self._in_arguments or f"{OPEN}\n" in self._held or self._held.endswith(OPEN)

    def add(self, text: str, last: bool) -> tuple[str, list[CallPart]]:
        self._held += text
        content, parts = "", []
        if self._in_arguments:
            parts.append(CallPart(self.calls - 1, None, self._take_arguments()))
        while not self._in_arguments and (head := _HEAD.search(self._held)):
            content += "" if self.calls else self._held[: head.start()].rstrip()
            self._held, self.calls = self._held[head.end() :], self.calls + 1
            parts.append(CallPart(self.calls - 1, head[1], self._take_arguments()))
        if not self.calls:
            content += self._take_text(last)
        return content, [part for part in parts if part.name or part.arguments]

    def _take_arguments(self) -> str:
        arguments, closed, self._held = self._held.partition(_TAIL)
        self._in_arguments = not closed
        if not closed:
            certain = len(arguments) - unfinished_ending(arguments, [_TAIL])
            arguments, self._held = arguments[:certain], arguments[certain:]
        return arguments

    def _take_text(self, last: bool) -> str:
        """Holds back what may begin a call, and the spaces before it."""
        text = self._held
        if not last or self.within_call:
            text, opened, _ = text.partition(f"{OPEN}\n")
            text = text[
                : len(text) - (0 if opened else unfinished_ending(text, [f"{OPEN}\n"]))
            ].rstrip()
        self._held = self._held[len(text) :]
        return text
