"""OpenAI's replies, whole or as server-sent events."""

import itertools
import json
import logging
import operator
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse

from tokenmill_serve.backend import Piece, Progress

log = logging.getLogger(__name__)


def error_body(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_response(status: int, message: str, code: str | None = None) -> JSONResponse:
    return JSONResponse(error_body(status, message, code), status)


class Reply:
    def __init__(self, chat: bool, model: str, prompt_tokens: int) -> None:
        self._chat, self._prompt_tokens = chat, prompt_tokens
        prefix = "chatcmpl" if chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._opened: set[int] = set()

    def whole(self, progress: Progress) -> JSONResponse:
        choices = []
        by_choice = operator.attrgetter("choice")
        for _, group in itertools.groupby(sorted(progress.pieces, key=by_choice), by_choice):
            pieces = list(group)
            text = "".join(piece.text for piece in pieces)
            message = {"message": {"role": "assistant", "content": text}}
            choices.append(_choice(message if self._chat else {"text": text}, pieces[-1]))
        kind = "chat.completion" if self._chat else "text_completion"
        usage = self._usage(progress)
        return JSONResponse({**self._head, "object": kind, "choices": choices, "usage": usage})

    async def events(
        self, first: Progress, rest: AsyncIterator[Progress], include_usage: bool
    ) -> AsyncIterator[str]:
        progress = first
        try:
            while not progress.done:
                if events := self._events(progress):
                    yield events
                progress = await anext(rest)
        except Exception:
            # The status has gone out, so this is the only way left to say that the text is cut.
            log.exception("A stream failed")
            yield _data(error_body(500, "the engine failed while answering"))
            return
        usage = self._chunk(choices=[], usage=self._usage(progress)) if include_usage else ""
        yield f"{self._events(progress)}{usage}data: [DONE]\n\n"

    def _events(self, progress: Progress) -> str:
        events = ""
        for piece in progress.pieces:
            opening = {} if piece.choice in self._opened else {"role": "assistant"}
            self._opened.add(piece.choice)
            if piece.text or piece.finish_reason or opening:
                delta = {"delta": {**opening, "content": piece.text}}
                choice = _choice(delta if self._chat else {"text": piece.text}, piece)
                events += self._chunk(choices=[choice])
        return events

    def _chunk(self, **fields: Any) -> str:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        return _data({**self._head, "object": kind, **fields})

    def _usage(self, last: Progress) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": last.tokens,
            "total_tokens": self._prompt_tokens + last.tokens,
            "prompt_tokens_details": {"cached_tokens": last.cached_tokens},
        }


def _choice(content: dict[str, Any], piece: Piece) -> dict[str, Any]:
    ending = {"logprobs": None, "finish_reason": piece.finish_reason}
    return {"index": piece.choice, **content, **ending}


def _data(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"
