"""The replies of the completion and chat routes."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tokenmill.engine.request import Score
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import CallPart
from tokenmill_serve.answers import Delta, Reply, event, new_id
from tokenmill_serve.backend import Order, Progress
from tokenmill_serve.protocol import CompletionBody, GenerationBody

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def _shown(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class _ChoicesReply(Reply):
    PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(
        self, order: Order, model: str, body: GenerationBody, tokenizer: Tokenizer
    ) -> None:
        super().__init__(order)
        self.body, self.tokenizer = body, tokenizer
        self._head = {
            "id": new_id(self.PREFIX),
            "created": self.created,
            "model": model,
            "system_fingerprint": order.version.name,
        }

    @abstractmethod
    def content(self, delta: Delta) -> dict[str, Any]: ...

    def whole(self, progress: Progress) -> dict[str, Any]:
        choices, usage = list(map(self._choice, self.deltas(progress))), self._usage(progress)
        return {**self._head, "object": self.WHOLE, "choices": choices, "usage": usage}

    def events(self, progress: Progress) -> str:
        chunks: list[dict[str, Any]] = [
            {"choices": [self._choice(d)]} for d in self.deltas(progress)
        ]
        if progress.done and self.body.stream_options.include_usage:
            chunks.append({"choices": [], "usage": self._usage(progress)})
        events = "".join(event({**self._head, "object": self.CHUNK, **chunk}) for chunk in chunks)
        return events + ("data: [DONE]\n\n" if progress.done else "")

    def _choice(self, delta: Delta) -> dict[str, Any]:
        ending = {"logprobs": None, "finish_reason": delta.finish_reason}
        return {"index": delta.choice, **ending, **self.content(delta)}

    def _usage(self, last: Progress) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": last.tokens,
            "total_tokens": self.prompt_tokens + last.tokens,
            "prompt_tokens_details": {"cached_tokens": last.cached_tokens},
        }


class CompletionReply(_ChoicesReply):
    PREFIX, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(
        self, order: Order, model: str, body: CompletionBody, tokenizer: Tokenizer
    ) -> None:
        super().__init__(order, model, body, tokenizer)
        self._offsets = [0] * order.choices

    def content(self, delta: Delta) -> dict[str, Any]:
        text, unscored, number = delta.text, [], delta.choice // self.body.n
        if self.body.echo and delta.first:
            given, tokens = self.body.prompt[number], self.order.prompts[number]
            prompt = given if isinstance(given, str) else self.tokenizer.decode(tokens, True)
            text, unscored = prompt + text, tokens[:1]
            # A start token that we added is not in the text.
            self._offsets[delta.choice] = len(prompt) - len(self.tokenizer.decode(tokens, True))
        if self.body.logprobs is None:
            return {"text": text}
        return {"text": text, "logprobs": self._logprobs(delta.choice, unscored, delta.scores)}

    def _logprobs(
        self, choice: int, unscored: list[int], scores: Sequence[Score]
    ) -> dict[str, Any]:
        tokens = list(map(self.tokenizer.token_bytes, unscored + [s.token for s in scores]))
        # A character counts where it begins.
        lengths = (sum(byte >> 6 != 2 for byte in token) for token in tokens)
        *offsets, self._offsets[choice] = itertools.accumulate(
            lengths, initial=self._offsets[choice]
        )
        blanks = [None] * len(unscored)
        return {
            "tokens": list(map(_shown, tokens)),
            "token_logprobs": [*blanks, *(max(_LEAST_LOGPROB, score.logprob) for score in scores)],
            "top_logprobs": [*blanks, *map(self._best, scores)],
            "text_offset": [max(offset, 0) for offset in offsets],
        }

    def _best(self, score: Score) -> dict[str, float]:
        best: dict[str, float] = {}
        for token, logprob in [*score.best, score[:2]]:
            best.setdefault(_shown(self.tokenizer.token_bytes(token)), max(_LEAST_LOGPROB, logprob))
        return best


class ChatReply(_ChoicesReply):
    PREFIX, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def content(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if delta.first else {}
        message["content"] = delta.text or (None if delta.calls else "")
        if delta.calls:
            message["tool_calls"] = list(map(self._call, delta.calls))
        content: dict[str, Any] = {"delta" if self.order.stream else "message": message}
        if self.order.alternatives is not None:
            entries = [
                self._entry(token, logprob) | {"top_logprobs": [self._entry(*one) for one in best]}
                for token, logprob, best in delta.scores
            ]
            content["logprobs"] = {"content": entries, "refusal": None}
        return content

    def _call(self, part: CallPart) -> dict[str, Any]:
        call: dict[str, Any] = {"index": part.number} if self.order.stream else {}
        if part.name is None:
            return call | {"function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        return call | {"id": new_id("call_"), "type": "function", "function": function}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self.tokenizer.token_bytes(token)
        return {"token": _shown(data), "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(data)}
