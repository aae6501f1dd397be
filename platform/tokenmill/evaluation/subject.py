"""What an evaluation asks of a model, whether that is in this process or behind a URL."""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tokenmill.engine.options import EngineOptions
from tokenmill.text.messages import Message
from tokenmill.text.tools import Json

Advance = Callable[[float], object]  # is told how many more items are done


class Likelihood(NamedTuple):
    logprob: float
    tokens: int
    is_greedy: bool = False  # whether each token was the likeliest. Known only if asked for
    too_long: bool = False  # then the context lost its beginning


@dataclass(frozen=True)
class Ask:
    prompt: str | Sequence[Message]
    max_tokens: int
    stop: Sequence[str] = ()
    tools: Sequence[Json] = ()
    one_of: Sequence[str] = ()  # a model that can be held to these answers is
    temperature: float = 0
    seed: int = 0


@dataclass(frozen=True)
class Reply:
    text: str
    stopped: bool  # by itself, or at a stop string
    calls: Sequence[Json] = ()  # each {"name", "arguments"}
    too_long: bool = False  # the prompt left no room, so there is no text


def parsed_call(name: str, arguments: Any) -> Json:
    with contextlib.suppress(ValueError, TypeError):  # then it equals no expected call
        arguments = json.loads(arguments)
    return {"name": name, "arguments": arguments}


class Subject(Protocol):
    name: str
    identity: str  # changes with the weights, as far as that can be known
    is_assistant: bool  # whether questions are put as chats by default
    protocol: dict[str, Any]

    def likelihoods(
        self, groups: Sequence[tuple[str, Sequence[str]]], greedy: bool, advance: Advance
    ) -> list[list[Likelihood]]:
        """Of each ending of each context."""

    def read(
        self, documents: Sequence[Sequence[str]], window: int, advance: Advance
    ) -> tuple[list[Likelihood], str]:
        """Of each passage of each document, and a description of what a token sees."""

    def replies(self, asks: Sequence[Ask], advance: Advance) -> list[Reply]: ...

    def count_tokens(self, text: str) -> int: ...


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def open_subject(
    name: str, options: EngineOptions | None = None, key: str | None = None
) -> Subject:
    if is_url(name):
        from tokenmill.evaluation.remote import RemoteSubject

        return RemoteSubject(name, key)
    from tokenmill.evaluation.local import LocalSubject

    return LocalSubject(name, options or EngineOptions())
