"""The Python API: text in, text or log-probabilities out."""

import contextlib
import functools
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.checkpoint.adapters import with_adapters
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.loading import load_engine
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import FinishReason, Request, SamplingParams
from tokenmill.engine.texts import run_as_text
from tokenmill.errors import UserError, checked
from tokenmill.text.chat import ChatRenderer
from tokenmill.text.messages import Message
from tokenmill.text.stream import TextStream

# Text, token ids, or a chat as a list of {"role": ..., "content": ...}.
Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]

_DEFAULT_TOKENS = 128


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]  # with the end token, if there was one
    finish_reason: FinishReason | None  # None in all but the last piece of a stream


@dataclass(frozen=True)
class TokenScore:
    token: int
    text: str
    logprob: float


class LanguageModel:
    def __init__(self, model: str, **options: Any) -> None:
        settings = checked(EngineOptions, **options)
        folder = ModelFolder.open(model)
        self._tokenizer, self._engine = folder.tokenizer, load_engine(folder, settings)
        models = with_adapters(folder, settings.adapters)
        self._renderer = functools.cache(
            lambda name: ChatRenderer(models.get(name, folder).tokenizer)
        )
        self._in_use = threading.Lock()

    def generate(
        self, prompts: str | Sequence[Prompt], stop: str | Sequence[str] = (), **sampling: Any
    ) -> list[Completion]:
        """The `n` choices of each prompt in turn, computed as one batch."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        requests = [request for prompt in prompts for request in self._requests(prompt, sampling)]
        pieces: dict[Request, list[Completion]] = {request: [] for request in requests}
        for request, piece in self._pieces(requests, stop):
            pieces[request].append(piece)
        return [
            Completion(
                "".join(piece.text for piece in own),
                [token for piece in own for token in piece.tokens],
                own[-1].finish_reason,
            )
            for own in pieces.values()
        ]

    def stream(
        self, prompt: Prompt, stop: str | Sequence[str] = (), **sampling: Any
    ) -> Iterator[Completion]:
        """One continuation, a token at a time."""
        first, *others = self._requests(prompt, sampling)
        if others:
            raise UserError("a stream has one choice: drop n, or use generate")
        return (piece for _, piece in self._pieces([first], stop))

    def score(self, prompt: Prompt, adapter: str = "") -> list[TokenScore]:
        """The natural logarithm of each token's probability. The first token has none."""
        with self._alone():
            scores = self._engine.score(self._encode(prompt, False, adapter), adapter)
        decode = functools.partial(self._tokenizer.decode, keep_special=True)
        return [TokenScore(token, decode([token]), logprob) for token, logprob, _ in scores]

    def _encode(self, prompt: Any, prompt_reply: bool, adapter: str) -> list[int]:
        try:
            if isinstance(prompt, str):
                prompt.encode()
                return self._tokenizer.encode_prompt(prompt)
            if not any(isinstance(item, Mapping) for item in prompt):
                return [operator.index(token) for token in prompt]
            messages = [Message(**message) for message in prompt]
            "".join(message.role + message.content for message in messages).encode()
        except UnicodeEncodeError:
            raise UserError("the prompt is not valid UTF-8") from None
        except TypeError:
            raise UserError(
                "each prompt must be a string, a list of token ids, or a list of messages with a "
                "role and a content. `generate` takes a list of prompts"
            ) from None
        return self._renderer(adapter).encode(messages, prompt_reply).ids

    def _requests(self, prompt: Prompt, sampling: dict[str, Any]) -> list[Request]:
        tokens = self._encode(prompt, True, sampling.get("adapter", ""))
        fitting = max(min(_DEFAULT_TOKENS, self._engine.max_length - len(tokens)), 1)
        params = checked(SamplingParams, **{"max_tokens": fitting} | sampling)
        if params.max_tokens == 0:
            raise UserError("max_tokens: ask for at least one")
        return self._engine.requests(tokens, params)

    def _pieces(
        self, requests: list[Request], stop: str | Sequence[str]
    ) -> Iterator[tuple[Request, Completion]]:
        stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        streams = {r: TextStream(self._tokenizer, r.tokens, stops) for r in requests}
        with self._alone(), contextlib.closing(run_as_text(self._engine, streams)) as pieces:
            for request, token, text in pieces:
                yield request, Completion(text, [token], streams[request].finish_reason)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._in_use.acquire(blocking=False):
            raise UserError(
                "the model is busy with another call: finish or close an open stream first, and "
                "give `generate` a list of prompts instead of using threads"
            )
        try:
            yield
        finally:
            self._in_use.release()
