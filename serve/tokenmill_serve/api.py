"""The API front: keys, templates and tokenizing, all kept out of the engine's process."""

import asyncio
import contextlib
import functools
import hmac
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.errors import UserError, describe_invalid
from tokenmill.text.chat import ChatRenderer
from tokenmill_serve.backend import Backend, Order, Progress
from tokenmill_serve.protocol import MAX_BODY_BYTES, ChatBody, CompletionBody, GenerationBody
from tokenmill_serve.replies import Reply, error_response
from tokenmill_serve.settings import key_digest

Body = TypeVar("Body", bound=GenerationBody)

_ENCODE_INLINE_BYTES = 16_384


class Routes:
    def __init__(self, model: ModelFolder, name: str, backend: Backend) -> None:
        self._model, self._name, self._backend = model, name, backend
        self._created = int(time.time())
        # No text longer than this fits the context, so it can be refused without tokenizing.
        longest_token = max(map(len, model.tokenizer.backend.get_vocab()))
        self._max_characters = model.config.context * longest_token

    @functools.cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._model.tokenizer)

    async def health(self) -> Response:
        if await self._backend.is_ready():
            return JSONResponse({"status": "ok"})
        return error_response(503, "no engine is ready")

    async def models(self) -> Response:
        entry = {
            "id": self._name,
            "object": "model",
            "created": self._created,
            "owned_by": "tokenmill",
        }
        return JSONResponse({"object": "list", "data": [entry]})

    async def completions(self, request: Request) -> Response:
        body = await _read_body(request, CompletionBody)
        if isinstance(prompt := body.prompt, str):
            text, encode = prompt, self._model.tokenizer.encode_prompt
            prompt = await self._tokenize(len(text), lambda: encode(text))
        return await _unless_hung_up(request, self._answer(body, prompt))

    async def chat(self, request: Request) -> Response:
        body = await _read_body(request, ChatBody)
        messages = body.conversation()
        characters = sum(len(message.content) for message in messages)
        prompt = await self._tokenize(characters, lambda: self._renderer.encode(messages, True).ids)
        return await _unless_hung_up(request, self._answer(body, prompt))

    async def _tokenize(self, characters: int, encode: Callable[[], list[int]]) -> list[int]:
        if characters > self._max_characters:
            limit = self._model.config.context
            raise UserError(f"the prompt is far over the limit of {limit} tokens: shorten it")
        return encode() if characters < _ENCODE_INLINE_BYTES else await asyncio.to_thread(encode)

    async def _answer(self, body: GenerationBody, prompt: list[int]) -> Response:
        reply = Reply(isinstance(body, ChatBody), self._name, len(prompt))
        progress = self._backend.generate(Order(prompt, body.sampling(), body.stop, body.stream))
        first = await anext(progress)  # before the status goes out, so a refusal can be a 400
        if body.stream:
            events = reply.events(first, progress, body.stream_options.include_usage)
            return _EventStream(events, progress)
        await progress.aclose()
        return reply.whole(first)


class _EventStream(StreamingResponse):
    """Ends the generation as soon as the response ends, not when it is next collected."""

    def __init__(self, events: Any, source: AsyncGenerator[Progress, None]) -> None:
        super().__init__(
            events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
        self._source = source

    async def __call__(self, *connection: Any) -> None:
        async with contextlib.aclosing(self._source):
            await super().__call__(*connection)


async def _read_body(request: Request, kind: type[Body]) -> Body:
    raw = bytearray()
    async for part in request.stream():
        raw += part
        if len(raw) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    try:
        return kind.model_validate_json(raw)
    except ValidationError as error:
        raise UserError(describe_invalid(error.errors()[:5])) from None


async def _unless_hung_up(request: Request, answer: Awaitable[Response]) -> Response:
    """Once the body is read, the only message left for a client to send is that it has gone."""
    answering, hang_up = asyncio.ensure_future(answer), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
        return answering.result() if answering.done() else Response(status_code=499)
    finally:
        answering.cancel()
        hang_up.cancel()


def create_app(model: ModelFolder, name: str, backend: Backend, digest: bytes | None) -> FastAPI:
    async def authorize(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if digest and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key_digest(key), digest)
        ):
            raise HTTPException(401, "send the server's API key as `Authorization: Bearer KEY`")

    routes, v1 = Routes(model, name, backend), APIRouter(dependencies=[Depends(authorize)])
    v1.get("/models")(routes.models)
    v1.post("/completions")(routes.completions)
    v1.post("/chat/completions")(routes.chat)
    app = FastAPI(
        openapi_url=None,
        exception_handlers={
            UserError: _on_user_error,
            ClientDisconnect: _on_hang_up,
            HTTPException: _on_http_error,
            Exception: _on_failure,
        },
    )
    app.get("/health")(routes.health)
    app.include_router(v1, prefix="/v1")
    return app


async def _on_user_error(request: Request, error: UserError) -> Response:
    return error_response(400, str(error))


async def _on_hang_up(request: Request, error: ClientDisconnect) -> Response:
    return Response(status_code=499)


async def _on_http_error(request: Request, error: HTTPException) -> Response:
    code = "invalid_api_key" if error.status_code == 401 else None
    return error_response(error.status_code, error.detail, code)


async def _on_failure(request: Request, error: Exception) -> Response:
    return error_response(500, "the server failed while answering")
