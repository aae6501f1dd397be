"""The routes that use the model. Templates and tokenizing are kept out of the engine's process."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tokenmill_serve.answers import Reply
from tokenmill_serve.backend import Backend, Order, Progress, Superseded
from tokenmill_serve.connections import EventStream, Parsed, unless_hung_up, with_body
from tokenmill_serve.errors import status_of
from tokenmill_serve.metrics import Metrics
from tokenmill_serve.orders import OrderWriter
from tokenmill_serve.protocol import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from tokenmill_serve.releases import Releases
from tokenmill_serve.replies import ChatReply, CompletionReply
from tokenmill_serve.responses_protocol import ResponsesBody
from tokenmill_serve.responses_reply import ResponsesReply
from tokenmill_serve.settings import ServiceSettings

_Prepare = Callable[[Parsed, OrderWriter, str], Reply]  # the last is the model's name


class Routes:
    def __init__(
        self, settings: ServiceSettings, releases: Releases, backend: Backend, metrics: Metrics
    ) -> None:
        self._releases, self._backend, self._metrics = releases, backend, metrics
        self._name, self._created = settings.name, int(time.time())
        self._open_choices, self._most_choices = 0, settings.max_requests

    async def models(self) -> Response:
        names = [self._name, *filter(None, self._releases.current.writers)]
        return JSONResponse({"object": "list", "data": list(map(self._described, names))})

    async def model(self, name: str) -> Response:
        return JSONResponse(self._described(name))

    async def completions(self, request: Request) -> Response:
        def prepare(body: CompletionBody, writer: OrderWriter, name: str) -> Reply:
            return CompletionReply(writer.completion(body), name, body, writer.model.tokenizer)

        return await self._serve(request, CompletionBody, prepare)

    async def chat(self, request: Request) -> Response:
        def prepare(body: ChatBody, writer: OrderWriter, name: str) -> Reply:
            return ChatReply(writer.chat(body), name, body, writer.model.tokenizer)

        return await self._serve(request, ChatBody, prepare)

    async def responses(self, request: Request) -> Response:
        def prepare(body: ResponsesBody, writer: OrderWriter, name: str) -> Reply:
            return ResponsesReply(writer.chat(body.as_chat()), name, body)

        return await self._serve(request, ResponsesBody, prepare)

    async def tokenize(self, request: Request) -> Response:
        def encode(body: TokenizeBody) -> Response:
            writer = self._writer(body.model)
            if body.messages:
                tokens = writer.encode_chat(body.messages, body.tools, body.add_generation_prompt)
            else:
                tokens = writer.encode(body.prompt) if body.prompt else []
            context = writer.model.config.context
            return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": context})

        return await with_body(request, TokenizeBody, encode)

    async def detokenize(self, request: Request) -> Response:
        def decode(body: DetokenizeBody) -> Response:
            return JSONResponse({"prompt": self._writer(body.model).decode(body.tokens)})

        return await with_body(request, DetokenizeBody, decode)

    def _writer(self, name: str, strict: bool = False) -> OrderWriter:
        """With one model, any name will do. With adapters, a typo must not get the base."""
        writers = self._releases.current.writers
        if name not in (self._name, *writers) and (strict or len(writers) > 1):
            known = ", ".join([self._name, *filter(None, writers)])
            raise HTTPException(404, f"this server has only these models: {known}")
        return writers.get(name, writers[""])

    def _described(self, name: str) -> dict[str, Any]:
        version, writer = self._releases.current.version, self._writer(name, strict=True)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "tokenmill",
            "version": version.name,
            "max_model_len": writer.model.config.context,
        }

    async def _serve(
        self, request: Request, kind: type[Parsed], prepare: _Prepare[Parsed]
    ) -> Response:
        def for_current(body: Parsed) -> tuple[Parsed, Reply]:
            writer = self._writer(getattr(body, "model", ""))
            return body, prepare(body, writer, writer.adapter or self._name)

        async def answer(body: Parsed, reply: Reply) -> Response:
            while True:
                with contextlib.suppress(Superseded):
                    return await self._answer(reply)
                # The new version may have another tokenizer or template.
                _, reply = await asyncio.to_thread(for_current, body)

        return await unless_hung_up(request, answer(*await with_body(request, kind, for_current)))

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
        began, before = time.monotonic(), None
        try:
            async with contextlib.aclosing(self._backend.generate(order)) as source:
                async for progress in source:
                    self._metrics.count(order, before, progress, time.monotonic() - began)
                    yield (before := progress)
        except Exception as error:
            if before:  # no status will tell of this one
                self._metrics.errors.labels(status_of(error)).inc()
            raise
        finally:
            self._open_choices -= order.choices
