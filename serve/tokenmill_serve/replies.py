"""OpenAI's replies, whole or as server-sent events."""

import json
import logging
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from fastapi.responses import JSONResponse

from tokenmill.engine.request import FinishReason

log = logging.getLogger(__name__)


class TextPiece(NamedTuple):
    text: str
    finish_reason: FinishReason | None
    tokens_so_far: int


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

    async def whole(self, pieces: AsyncIterator[TextPiece]) -> JSONResponse:
        received = [piece async for piece in pieces]
        text, last = "".join(piece.text for piece in received), received[-1]
        content = (
            {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        )
        kind = "chat.completion" if self._chat else "text_completion"
        body = {**self._head, "object": kind, "choices": [_choice(content, last)]}
        return JSONResponse(body | {"usage": self._usage(last)})

    async def events(
        self, first: TextPiece, rest: AsyncIterator[TextPiece], include_usage: bool
    ) -> AsyncIterator[str]:
        piece = first
        yield self._event(piece, role="assistant")
        try:
            async for piece in rest:
                if piece.text or piece.finish_reason:
                    yield self._event(piece)
        except Exception:
            # The status has gone out, so this is the only way left to say that the text is cut.
            log.exception("A stream failed")
            yield _data(error_body(500, "the engine failed while answering"))
            return
        usage = self._chunk(choices=[], usage=self._usage(piece)) if include_usage else ""
        yield f"{usage}data: [DONE]\n\n"

    def _event(self, piece: TextPiece, **opening: str) -> str:
        content = (
            {"delta": {**opening, "content": piece.text}} if self._chat else {"text": piece.text}
        )
        return self._chunk(choices=[_choice(content, piece)])

    def _chunk(self, **fields: Any) -> str:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        return _data({**self._head, "object": kind, **fields})

    def _usage(self, last: TextPiece) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": last.tokens_so_far,
            "total_tokens": self._prompt_tokens + last.tokens_so_far,
        }


def _choice(content: dict[str, Any], piece: TextPiece) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": piece.finish_reason}


def _data(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"
