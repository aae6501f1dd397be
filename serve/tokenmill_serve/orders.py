"""Turns request bodies into orders: renders chats, tokenizes, and writes grammars."""

import functools
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.errors import UserError
from tokenmill.text.chat import CallingMessage, ChatRenderer, Message
from tokenmill.text.tools import Json, call_grammar
from tokenmill_serve.backend import Order
from tokenmill_serve.board import Version
from tokenmill_serve.protocol import (
    MAX_CHOICES,
    ChatBody,
    ChatMessage,
    CompletionBody,
    GenerationBody,
    Tool,
)

_MAX_GRAMMAR_CHARACTERS = 256 << 10
_MAX_PROMPT_TOKENS = 1 << 22  # over all choices, each of which has its own copy


class OrderWriter:
    def __init__(self, model: ModelFolder, version: Version) -> None:
        self.model, self._tokenizer, self._version = model, model.tokenizer, version
        # No text longer than this fits the context, so it can be refused without tokenizing.
        longest_token = max(map(len, model.tokenizer.backend.get_vocab()))
        self._max_characters = model.config.context * longest_token

    def completion(self, body: CompletionBody) -> Order:
        prompts = [self.encode(p) if isinstance(p, str) else p for p in body.prompt]
        grammar = f"start: {rule}" if (rule := body.rule()) else None
        return self._order(body, prompts, grammar)._replace(
            alternatives=body.logprobs, score_prompt=body.echo
        )

    def chat(self, body: ChatBody) -> Order:
        rule, tools = body.rule(), _plain(body.callable_tools())
        grammar = f"start: {rule}" if rule else None
        if tools:
            several = body.parallel_tool_calls and isinstance(body.tool_choice, str)
            required = body.tool_choice != "auto"
            grammar = call_grammar(self._tokenizer, tools, required, several, rule)
        prompt = self.encode_chat(body.messages, body.tools if tools else [], True)
        return self._order(body, [prompt], grammar)._replace(
            alternatives=body.top_logprobs if body.logprobs else None, has_tools=bool(tools)
        )

    def encode(self, text: str) -> list[int]:
        self._check_size(len(text))
        return self._tokenizer.encode_prompt(text)

    def encode_chat(
        self, messages: Sequence[ChatMessage], tools: Sequence[Tool], prompt_reply: bool
    ) -> list[int]:
        turns, described = list(map(_turn, messages)), _plain(tools)
        calls = [call.function.arguments for message in messages for call in message.tool_calls]
        texts = [*(turn.content for turn in turns), *calls, *map(str, described)]
        self._check_size(sum(map(len, texts)))
        return self._renderer.encode(turns, prompt_reply, described).ids

    def decode(self, tokens: Sequence[int]) -> str:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.model.vocabulary:
            raise UserError(f"token ids must be from 0 to {self.model.vocabulary - 1}")
        return self._tokenizer.decode(tokens, keep_special=True)

    @functools.cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._tokenizer)

    def _check_size(self, characters: int) -> None:
        if characters > self._max_characters:
            limit = self.model.config.context
            raise UserError(f"the prompt is far over the limit of {limit} tokens: shorten it")

    def _order(self, body: GenerationBody, prompts: list[list[int]], grammar: str | None) -> Order:
        order = Order(
            self._version, prompts, body.sampling(), body.stream, body.stop, grammar=grammar
        )
        if order.choices > MAX_CHOICES or body.n * sum(map(len, prompts)) > _MAX_PROMPT_TOKENS:
            raise UserError(
                f"a request may have {MAX_CHOICES} choices, with {_MAX_PROMPT_TOKENS:,} prompt "
                "tokens in all: lower n, or send fewer prompts"
            )
        if grammar and len(grammar) > _MAX_GRAMMAR_CHARACTERS:
            raise UserError(
                f"the schemas are over the limit of {_MAX_GRAMMAR_CHARACTERS >> 10} KiB"
            )
        if grammar and body.ignore_eos:
            raise UserError("ignore_eos cannot go with tools or structured output, which must end")
        return order


def _plain(tools: Sequence[Tool]) -> list[Json]:
    return [tool.model_dump(exclude_none=True) for tool in tools]


def _turn(message: ChatMessage) -> Message:
    role, content = "system" if message.role == "developer" else message.role, message.content
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    calls: list[Json] = [
        {"type": "function", "function": {"name": f.name, "arguments": _parsed(f.arguments)}}
        for f in (call.function for call in message.tool_calls)
    ]
    return CallingMessage("assistant", text, calls) if calls else Message(role, text)


def _parsed(arguments: str) -> Any:
    try:
        return from_json(arguments or "{}")
    except ValueError as error:
        raise UserError(f"a tool call's arguments are not valid JSON: {error}") from None
