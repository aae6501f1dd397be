"""The one chat renderer, for training and serving. It knows who wrote each character."""

import dataclasses
import datetime
import functools
import json
import re
import secrets
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.errors import UserError
from tokenmill.text.chat_tokens import EncodedChat, WrittenChat, encode_chat
from tokenmill.text.messages import CallingMessage, Message
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import Json, as_plain_turns, call_text

# `user` stands for all text that comes from outside: system, user and tool messages, and
# answers that are not to be learned.
Author = Literal["template", "user", "assistant"]

_THINK = re.compile(r"((?:<think>\s*)?</think>\s*|<think>\s*|\n</think>\s*)")


class Segment(NamedTuple):
    author: Author
    text: str


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _environment(now: Callable[[], datetime.datetime]) -> jinja2.Environment:
    """What templates written for transformers expect."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: now().strftime(form)
    return environment


class ChatRenderer:
    def __init__(
        self, tokenizer: Tokenizer, now: Callable[[], datetime.datetime] = datetime.datetime.now
    ) -> None:
        if tokenizer.chat_template is None:
            raise UserError("this model has no chat template: give it a plain prompt instead")
        self._tokenizer = tokenizer
        # `generation` blocks mark the assistant's text, which we find ourselves.
        source = re.sub(
            r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", tokenizer.chat_template
        )
        try:
            self._template = _environment(now).from_string(source)
        except jinja2.TemplateError as error:
            raise UserError(f"the model's chat template is not valid: {error}") from None
        self._special = tokenizer.special_pattern

    def render(
        self,
        messages: Sequence[Message],
        prompt_reply: bool,
        tools: Sequence[Json] = (),
        unlearned: Container[int] = (),
    ) -> list[Segment]:
        """Renders twice, once with marks around the contents, and reads the marks back."""
        text = self._apply(messages, prompt_reply, tools)
        mark = f"\ufdd0{secrets.token_hex(8)}"
        marked_tools = self._marked_json(list(tools), mark)
        # A template that inspects contents may react to marks; special tokens still get theirs.
        for specials_only in (False, True):
            marked = [
                self._marked(message, number not in unlearned, mark, specials_only)
                for number, message in enumerate(messages)
            ]
            segments = list(_segments(self._apply(marked, prompt_reply, marked_tools), mark))
            if "".join(segment.text for segment in segments) == text:
                return segments
        raise UserError("the chat template alters special tokens in a message: remove them")

    def encode(
        self,
        messages: Sequence[Message],
        prompt_reply: bool,
        tools: Sequence[Json] = (),
        unlearned: Container[int] = (),
    ) -> EncodedChat:
        return encode_chat(self._tokenizer, self.write(messages, prompt_reply, tools, unlearned))

    def write(
        self,
        messages: Sequence[Message],
        prompt_reply: bool,
        tools: Sequence[Json] = (),
        unlearned: Container[int] = (),
    ) -> WrittenChat:
        segments = self.render(messages, prompt_reply, tools, unlearned)
        text = "".join(segment.text for segment in segments)
        lengths = [len(segment.text) for segment in segments]
        in_message, by_assistant = (
            np.array([segment.author in authors for segment in segments]).repeat(lengths)
            for authors in (("user", "assistant"), ("assistant",))
        )
        for number, start, end in _call_spans(messages, text, in_message):
            by_assistant[start:end] = number not in unlearned
        if any(_THINK.search(m.content) for m in messages if m.role == "assistant"):
            for start, end in (tags.span() for tags in _THINK.finditer(text)):
                by_assistant[start:end] = by_assistant[max(start - 1, 0) : end + 1].any()
        return WrittenChat(text, in_message, by_assistant)

    def _marked(self, message: Message, learned: bool, mark: str, specials_only: bool) -> Message:
        """Special tokens are marked apart, so they keep their marks if a template cuts the rest."""
        opener = mark + ("a" if learned and message.role == "assistant" else "u")
        pieces = self._special.split(message.content)
        for index, piece in enumerate(pieces):
            if index % 2 or not specials_only:
                # Templates cut an answer at the tags of its reasoning, so those stay unmarked.
                parts = [piece] if index % 2 or message.role != "assistant" else _THINK.split(piece)
                parts[::2] = [_between(opener, part, f"{mark}e") for part in parts[::2]]
                pieces[index] = "".join(parts)
        changes: dict[str, Any] = {"content": "".join(pieces)}
        if isinstance(message, CallingMessage):
            changes["tool_calls"] = self._marked_json(message.tool_calls, mark)
        return dataclasses.replace(message, **changes)

    def _marked_json(self, value: Any, mark: str) -> Any:
        """Tools and arguments come from outside too."""
        if isinstance(value, str):
            return self._special.sub(lambda found: f"{mark}u{found[0]}{mark}e", value)
        if isinstance(value, dict):
            return dict(self._marked_json(list(item), mark) for item in value.items())
        return (
            [self._marked_json(item, mark) for item in value] if isinstance(value, list) else value
        )

    @functools.cached_property
    def _has_our_tool_format(self) -> bool:
        function = {"name": "f", "description": "A probe.", "parameters": {"properties": {}}}
        call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
        turns = [
            Message("user", "?"),
            CallingMessage("assistant", "", [call]),
            Message("tool", "2"),
        ]
        try:
            text = self._fill(
                list(map(vars, turns)), True, [{"type": "function", "function": function}]
            )
        except UserError:
            return False
        return "A probe." in text and call_text("f", {"x": 1}) in text

    def _apply(self, messages: Sequence[Message], prompt_reply: bool, tools: Sequence[Json]) -> str:
        turns: list[Json] = list(map(vars, messages))
        uses_tools = tools or any("tool_calls" in turn for turn in turns)
        if uses_tools and not self._has_our_tool_format:
            turns, tools = as_plain_turns(turns, tools), ()
        return self._fill(turns, prompt_reply, tools)

    def _fill(self, turns: list[Json], prompt_reply: bool, tools: Sequence[Json]) -> str:
        variables: dict[str, Any] = {
            "messages": turns,
            "add_generation_prompt": prompt_reply,
            "tools": list(tools) or None,
            "documents": None,
        }
        try:
            return self._template.render(**self._tokenizer.named_tokens, **variables)
        except (jinja2.TemplateError, TypeError) as error:
            raise UserError(f"the chat template refused these messages: {error}") from None


def _between(opener: str, text: str, closer: str) -> str:
    """Outer spaces stay outside the marks, where a template can still trim them."""
    return text.replace(core, opener + core + closer, 1) if (core := text.strip()) else text


def _call_spans(
    messages: Sequence[Message], text: str, in_message: np.ndarray
) -> Iterator[tuple[int, int, int]]:
    """(message, start, end). The template writes a tool call, but the assistant must learn it."""
    at = 0
    for number, message in enumerate(messages):
        for place, call in enumerate(getattr(message, "tool_calls", ())):
            written = call_text(**call["function"])
            start = text.find(written, at)
            while start >= 0 and in_message[start]:  # only quoted there
                start = text.find(written, start + 1)
            if start >= 0:
                at = start + len(written)
                yield number, start - bool(place or message.content), at


def _segments(marked: str, mark: str) -> Iterator[Segment]:
    """Text between an opening mark and the very next closing one is a message's."""
    first, *pieces = marked.split(mark)
    yield Segment("template", first)
    for piece, following in zip(pieces, [*pieces[1:], ""], strict=False):
        author: Author = "template"
        if following.startswith("e") and not piece.startswith("e"):
            author = "assistant" if piece.startswith("a") else "user"
        yield Segment(author, piece[1:])
