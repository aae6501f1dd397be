"""Turns request bodies into orders: renders chats, tokenizes, and writes grammars."""

import functools
from collections.abc import Sequence
from typing import Any

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.errors import UserError
from tokenmill.text.chat import ChatRenderer
from tokenmill.text.messages import CallingMessage, Message, read_messages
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
_SLICE = 1 << 16
_MAX_LOGPROBS = 2_000_000
_MAX_PROMPT_TOKENS = 1 << 22  # over all choices, each of which has its own copy


class OrderWriter:
    def __init__(self, model: ModelFolder, version: Version, adapter: str) -> None:
        self.adapter = adapter
        self.model, self._tokenizer, self._version = model, model.tokenizer, version

    def completion(self, body: CompletionBody) -> Order:
        prompts = [self.encode(p) if isinstance(p, str) else p for p in body.prompt]
        grammar = f"start: {rule}" if (rule := body.rule()) else None
        return self._order(
            body, prompts, grammar=grammar, alternatives=body.logprobs, score_prompt=body.echo
        )

    def chat(self, body: ChatBody) -> Order:
        rule, tools = body.rule(), _plain(body.callable_tools())
        grammar = f"start: {rule}" if rule else None
        if tools:
            several = body.parallel_tool_calls and isinstance(body.tool_choice, str)
            required = body.tool_choice != "auto"
            grammar = call_grammar(self._tokenizer, tools, required, several, rule)
        prompt = self.encode_chat(body.messages, body.tools if tools else [], True)
        alternatives = body.top_logprobs if body.logprobs else None
        return self._order(
            body, [prompt], grammar=grammar, alternatives=alternatives, has_tools=bool(tools)
        )

    def encode(self, text: str) -> list[int]:
        self._check_size(text)
        return self._tokenizer.encode_prompt(text)

    def encode_chat(
        self, messages: Sequence[ChatMessage], tools: Sequence[Tool], prompt_reply: bool
    ) -> list[int]:
        turns, described = read_messages([m.model_dump() for m in messages]), _plain(tools)
        self._check_size(
            "\n".join(map(str, [*described, *(t.content for t in turns), *_calls(turns)]))
        )
        return self._renderer.encode(turns, prompt_reply, described).ids

    def decode(self, tokens: Sequence[int]) -> str:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.model.vocabulary:
            raise UserError(f"token ids must be from 0 to {self.model.vocabulary - 1}")
        return self._tokenizer.decode(tokens, keep_special=True)

    @functools.cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._tokenizer)

    def _check_size(self, text: str) -> None:
        """Counts a slice at a time, so that a text far too long costs little."""
        limit, count = self.model.config.context, 0
        for start in range(0, len(text) if len(text) > 2 * limit else 0, _SLICE):
            count += len(self._tokenizer.encode_prompt(text[start : start + _SLICE]))
            if count > 2 * limit:
                raise UserError(f"the prompt is far over the limit of {limit} tokens: shorten it")

    def _order(self, body: GenerationBody, prompts: list[list[int]], **extras: Any) -> Order:
        params = body.sampling().model_copy(update={"adapter": self.adapter})
        order = Order(self._version, prompts, params, body.stream, body.stop, **extras)
        _check_limits(order, self.model.config.context)
        return order


def _check_limits(order: Order, context: int) -> None:
    prompt_tokens = order.params.n * sum(map(len, order.prompts))
    if order.choices > MAX_CHOICES or prompt_tokens > _MAX_PROMPT_TOKENS:
        raise UserError(
            f"a request may have {MAX_CHOICES} choices, with {_MAX_PROMPT_TOKENS:,} prompt "
            "tokens in all: lower n, or send fewer prompts"
        )
    if order.alternatives is not None:
        longest = order.params.max_tokens
        if longest is None:  # the context alone bounds one choice well enough
            longest = context * (order.choices > 1)
        held = 0 if order.stream else min(longest, context)
        scored = order.score_prompt * prompt_tokens + order.choices * held
        if scored * (1 + order.alternatives) > _MAX_LOGPROBS:
            raise UserError(
                f"a reply may hold {_MAX_LOGPROBS:,} log-probabilities: ask for fewer, "
                "or give a lower max_tokens"
            )
    if len(order.grammar or "") > _MAX_GRAMMAR_CHARACTERS:
        raise UserError(f"the schemas are over the limit of {_MAX_GRAMMAR_CHARACTERS >> 10} KiB")
    if order.grammar and order.params.ignore_eos:
        raise UserError("ignore_eos cannot go with tools or structured output, which must end")


def _plain(tools: Sequence[Tool]) -> list[Json]:
    return [tool.as_given for tool in tools]


def _calls(turns: Sequence[Message]) -> list[Json]:
    return [call for turn in turns if isinstance(turn, CallingMessage) for call in turn.tool_calls]
