"""The API front: keys, templates and tokenizing, all kept out of the engine's process."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill_serve.answers import Reply
from tokenmill_serve.backend import Backend, Order, Progress
from tokenmill_serve.connections import (
    EventStream,
    RequestIds,
    key_check,
    unless_hung_up,
    with_body,
)
from tokenmill_serve.errors import error_response
from tokenmill_serve.orders import OrderWriter
from tokenmill_serve.protocol import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from tokenmill_serve.replies import ChatReply, CompletionReply
from tokenmill_serve.responses_protocol import ResponsesBody
from tokenmill_serve.responses_reply import ResponsesReply
from tokenmill_serve.settings import ServiceSettings

_PAGE = {
    "/": ("index.html", "html"),
    "/page.js": ("page.js", "javascript"),
    "/page.css": ("page.css", "css"),
}
_PAGE_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"


class Routes:
    def __init__(self, model: ModelFolder, settings: ServiceSettings, backend: Backend) -> None:
        self._writer, self._tokenizer = OrderWriter(model), model.tokenizer
        self._name, self._backend, self._created = settings.name, backend, int(time.time())
        self._open_choices, self._most_choices = 0, settings.max_requests

    async def health(self) -> Response:
        if not await self._backend.is_ready():
            raise HTTPException(503, "no engine is ready")
        return JSONResponse({"status": "ok"})

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._described()]})

    async def model(self, name: str) -> Response:
        if name != self._name:
            raise HTTPException(404, f"this server has only the model {self._name}")
        return JSONResponse(self._described())

    async def completions(self, request: Request) -> Response:
        def prepare(body: CompletionBody) -> Reply:
            return CompletionReply(self._writer.completion(body), self._name, body, self._tokenizer)

        reply = await with_body(request, CompletionBody, prepare)
        return await unless_hung_up(request, self._answer(reply))

    async def chat(self, request: Request) -> Response:
        def prepare(body: ChatBody) -> Reply:
            return ChatReply(self._writer.chat(body), self._name, body, self._tokenizer)

        reply = await with_body(request, ChatBody, prepare)
        return await unless_hung_up(request, self._answer(reply))

    async def responses(self, request: Request) -> Response:
        def prepare(body: ResponsesBody) -> Reply:
            return ResponsesReply(self._writer.chat(body.as_chat()), self._name, body)

        reply = await with_body(request, ResponsesBody, prepare)
        return await unless_hung_up(request, self._answer(reply))

    async def tokenize(self, request: Request) -> Response:
        def encode(body: TokenizeBody) -> Response:
            writer, context = self._writer, self._writer.model.config.context
            if body.messages:
                tokens = writer.encode_chat(body.messages, body.tools, body.add_generation_prompt)
            else:
                tokens = writer.encode(body.prompt) if body.prompt else []
            return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": context})

        return await with_body(request, TokenizeBody, encode)

    async def detokenize(self, request: Request) -> Response:
        def decode(body: DetokenizeBody) -> Response:
            self._writer.check_ids(body.tokens)
            return JSONResponse({"prompt": self._tokenizer.decode(body.tokens, keep_special=True)})

        return await with_body(request, DetokenizeBody, decode)

    def _described(self) -> dict[str, Any]:
        return {
            "id": self._name,
            "object": "model",
            "created": self._created,
            "owned_by": "tokenmill",
            "max_model_len": self._writer.model.config.context,
        }

    async def _answer(self, reply: Reply) -> Response:
        progress = self._generate(reply.order)
        first = await anext(progress)  # before the status goes out, so a refusal can be a 4xx
        if reply.order.stream:
            return EventStream(reply.stream(first, progress), progress)
        await progress.aclose()
        if reply.order.alternatives is None:
            return JSONResponse(reply.whole(first))
        return await asyncio.to_thread(lambda: JSONResponse(reply.whole(first)))  # it may be large

    async def _generate(self, order: Order) -> AsyncGenerator[Progress, None]:
        if self._open_choices and self._open_choices + order.choices > self._most_choices:
            raise HTTPException(429, "the server is full: try again shortly", {"Retry-After": "1"})
        self._open_choices += order.choices
        try:
            async with contextlib.aclosing(self._backend.generate(order)) as source:
                async for progress in source:
                    yield progress
        finally:
            self._open_choices -= order.choices


def create_app(model: ModelFolder, settings: ServiceSettings, backend: Backend) -> FastAPI:
    routes = Routes(model, settings, backend)
    posts: dict[str, tuple[Any, type[BaseModel]]] = {
        "/v1/completions": (routes.completions, CompletionBody),
        "/v1/chat/completions": (routes.chat, ChatBody),
        "/v1/responses": (routes.responses, ResponsesBody),
        "/tokenize": (routes.tokenize, TokenizeBody),
        "/detokenize": (routes.detokenize, DetokenizeBody),
    }
    keyed = APIRouter(dependencies=[Depends(key_check(settings.key_digests))])
    keyed.get("/v1/models")(routes.models)
    keyed.get("/v1/models/{name:path}")(routes.model)
    # Bodies are read by hand, for their limit and because curl calls them forms.
    kinds = [(kind, "validation") for _, kind in posts.values()]
    references, definitions = models_json_schema(kinds, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    for path, (route, kind) in posts.items():
        content = {"application/json": {"schema": references[kind, "validation"]}}
        keyed.post(path, openapi_extra={"requestBody": {"required": True, "content": content}})(
            route
        )

    app = FastAPI(
        title="tokenmill",
        version=version("tokenmill"),
        docs_url=None,  # both load assets from elsewhere
        redoc_url=None,
        exception_handlers={HTTPException: error_response},
    )
    app.add_middleware(RequestIds)
    app.get("/health")(routes.health)
    app.include_router(keyed)
    app.openapi()["components"]["schemas"] |= definitions["$defs"]
    for path, (name, language) in _PAGE.items():
        text = Path(__file__).with_name("page").joinpath(name).read_bytes()
        headers = {"Content-Security-Policy": _PAGE_POLICY}
        app.add_route(path, Response(text, 200, headers, f"text/{language}"), ["GET"])  # type: ignore[arg-type]
    return app
