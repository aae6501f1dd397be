"""A model behind an OpenAI-compatible URL, as the subject of an evaluation."""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from tokenmill.api_client import Api, Item, Refused, Result, Session
from tokenmill.errors import UserError
from tokenmill.evaluation.subject import Advance, Ask, Likelihood, Reply, parsed_call
from tokenmill.text.messages import Message
from tokenmill.text.tools import Json

_USERS, _SHORTEST_CUT = 32, 16
_OPENING = "#\n"
_TOO_LONG = re.compile(r"context (length|size|window)|the limit (is|of) \d+|too long")


class RemoteSubject:
    is_assistant = True

    def __init__(self, url: str, key: str | None) -> None:
        self._api = Api.at(url, key)
        self.name = f"{self._api.base}#{self._api.model}"
        self.identity = f"{self.name} {self._api.about.get('version', '')}"
        self.protocol: dict[str, Any] = {}

    def likelihoods(
        self, groups: Sequence[tuple[str, Sequence[str]]], greedy: bool, advance: Advance
    ) -> list[list[Likelihood]]:
        async def of_group(session: Session, group: tuple[str, Sequence[str]]) -> list[Likelihood]:
            return [await _fitted_likelihood(session, group[0], ending) for ending in group[1]]

        return self._map(of_group, groups, advance)

    def read(
        self, documents: Sequence[Sequence[str]], window: int, advance: Advance
    ) -> tuple[list[Likelihood], str]:
        pairs = (pair for passages in documents for pair in itertools.pairwise(["", *passages]))
        scored = self.likelihoods([(before, [own]) for before, own in pairs], False, advance)
        return [own for (own,) in scored], "each passage after the one before it"

    def replies(self, asks: Sequence[Ask], advance: Advance) -> list[Reply]:
        context = self._api.about.get("max_model_len")
        return self._map(functools.partial(_fitted_reply, context=context), asks, advance)

    def count_tokens(self, text: str) -> int:
        async def count(session: Session, ask: Ask) -> int:
            return (await session.call(*_request(ask)))["usage"]["prompt_tokens"]

        try:
            with_, without = self._api.map(count, [Ask(_said(t), 1) for t in (text, ".")], 1)
        except Refused:  # it has no chat template
            with_, without = self._api.map(count, [Ask(t, 1) for t in (text, ".")], 1)
        return with_ - without + 1

    def _map(
        self,
        send: Callable[[Session, Item], Awaitable[Result]],
        items: Sequence[Item],
        advance: Advance,
    ) -> list[Result]:
        async def counted(session: Session, item: Item) -> Result:
            result = await send(session, item)
            advance(1)
            return result

        return self._api.map(counted, items, _USERS)


def _said(text: str) -> list[Message]:
    return [Message("user", text)]


def _is_too_long(error: Refused) -> bool:
    return bool(_TOO_LONG.search(str(error)))


async def _fitted_likelihood(session: Session, context: str, ending: str) -> Likelihood:
    """We have no tokenizer, so a context that is too long is cut until the server takes it."""
    try:
        return await _likelihood(session, context, ending)
    except Refused as error:
        if not _is_too_long(error) or len(context + ending) < _SHORTEST_CUT:
            raise
    if 2 * len(context) > len(ending):
        found = await _fitted_likelihood(session, context[len(context) // 4 + 1 :], ending)
        return found._replace(too_long=True)
    middle = max(ending.find(" ", len(ending) // 2, 3 * len(ending) // 4), len(ending) // 2)
    first = await _fitted_likelihood(session, context, ending[:middle])
    rest = await _fitted_likelihood(session, context + ending[:middle], ending[middle:])
    sums = first.logprob + rest.logprob, first.tokens + rest.tokens
    return Likelihood(*sums, first.is_greedy and rest.is_greedy, too_long=True)


async def _likelihood(session: Session, context: str, ending: str) -> Likelihood:
    start = len(context.rstrip())
    if not start:  # a first token has no score
        context, start = _OPENING + context, len(_OPENING)
    prompt = context + ending
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 1}
    choice = (await session.call("completions", body))["choices"][0]
    scores = choice.get("logprobs") or {}
    if not (choice["text"].startswith(prompt) and scores.get("text_offset")):
        raise UserError(
            f"{session.base} does not echo a prompt's log-probabilities, which this task needs"
        )
    # The last token is the one generated. A token that spans the join belongs to the ending.
    ends = scores["text_offset"][1:]
    own = [n for n, end in enumerate(ends) if end > start and n]
    logprobs, best = ([scores[key][n] for n in own] for key in ("token_logprobs", "top_logprobs"))
    is_greedy = all(p >= max(top.values()) for p, top in zip(logprobs, best, strict=True))
    return Likelihood(sum(logprobs), len(own), is_greedy)


async def _fitted_reply(session: Session, ask: Ask, context: int | None) -> Reply:
    """As in our own engine, a reply gets the room that its prompt leaves."""
    if answer := await _answer(session, ask):
        return _reply(answer)
    if not (answer := await _answer(session, dataclasses.replace(ask, max_tokens=1))):
        return Reply("", False, too_long=True)
    room = context - answer["usage"]["prompt_tokens"] if context else ask.max_tokens
    shorter = dataclasses.replace(
        ask, max_tokens=room if 0 < room < ask.max_tokens else ask.max_tokens // 2
    )
    return await _fitted_reply(session, shorter, None)


async def _answer(session: Session, ask: Ask) -> Any:
    """None if it does not fit."""
    try:
        return await session.call(*_request(ask))
    except Refused as error:
        if "chat template" in str(error):
            raise UserError(f"{error}. For a base model, add --no-chat") from None
        if not _is_too_long(error):
            raise
    return None


def _reply(answer: Any) -> Reply:
    choice = answer["choices"][0]
    message = choice.get("message") or {}
    calls = [
        parsed_call(c["function"]["name"], c["function"]["arguments"])
        for c in message.get("tool_calls") or []
    ]
    text = choice.get("text") or message.get("content") or message.get("refusal") or ""
    return Reply(text, choice["finish_reason"] != "length", calls)


def _request(ask: Ask) -> tuple[str, dict[str, Any]]:
    body: dict[str, Any] = {"max_tokens": ask.max_tokens, "temperature": ask.temperature}
    body |= {"seed": ask.seed} if ask.temperature else {}
    body |= {key: list(given) for key in ("stop", "tools") if (given := getattr(ask, key))}
    if isinstance(ask.prompt, str):
        return "completions", body | {"prompt": ask.prompt}
    return "chat/completions", body | {"messages": _as_sent(ask.prompt)}


def _as_sent(messages: Sequence[Message]) -> list[Json]:
    """The API pairs results with calls by ids, and takes arguments as JSON text."""
    turns, numbers, unanswered = [], itertools.count(), list[str]()
    for message in messages:
        turn: dict[str, Any] = {"role": message.role, "content": message.content}
        if calls := getattr(message, "tool_calls", None):
            unanswered = [f"call{next(numbers):05d}" for _ in calls]
            turn["tool_calls"] = [
                call | {"id": id_, "function": _with_text_arguments(call["function"])}
                for id_, call in zip(unanswered, calls, strict=True)
            ]
        elif message.role == "tool" and unanswered:
            turn["tool_call_id"] = unanswered.pop(0)
        turns.append(turn)
    return list(turns)


def _with_text_arguments(function: Json) -> Json:
    return {**function, "arguments": json.dumps(function["arguments"])}
