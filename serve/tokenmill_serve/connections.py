"""What every request goes through: its id, its key, a bounded body, and a client that hangs up."""

import asyncio
import contextlib
import hmac
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.errors import UserError, describe_invalid
from tokenmill_serve.answers import new_id
from tokenmill_serve.errors import HUNG_UP, error_response
from tokenmill_serve.protocol import MAX_BODY_BYTES
from tokenmill_serve.settings import key_digest

T = TypeVar("T")
Parsed = TypeVar("Parsed", bound=BaseModel)

_INLINE_BYTES = 16_384


class Outcomes:
    """Gives each reply an id, turns each error into a reply, and tells of those."""

    def __init__(self, app: ASGIApp, on_error: Callable[[int], object]) -> None:
        self._app, self._on_error = app, on_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given, begun = Headers(scope=scope).get("x-request-id", ""), False
        name = given if re.fullmatch(r"[!-~]{1,128}", given) else new_id("req_")

        async def send_named(message: Message) -> None:
            nonlocal begun
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"], begun = name, True
                if message["status"] >= 400:
                    self._on_error(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, send_named)
        except Exception as error:
            if begun:
                raise
            error.add_note(f"In request {name}")
            await (await error_response(Request(scope), error))(scope, receive, send_named)


def key_check(digests: Sequence[bytes], kind: str) -> Callable[[Request], Awaitable[None]]:
    async def authorize(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        # All are compared, so that the time does not tell which one matched.
        matches = sum(hmac.compare_digest(key_digest(key), digest) for digest in digests)
        if digests and not (scheme.lower() == "bearer" and matches):
            raise HTTPException(401, f"send the server's {kind} key as `Authorization: Bearer KEY`")

    return authorize


async def with_body(request: Request, kind: type[Parsed], work: Callable[[Parsed], T]) -> T:
    """A large body is parsed and worked on in a thread, so that other requests go on."""
    raw = bytearray()
    async for part in request.stream():
        raw += part
        if len(raw) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")

    def parse_and_work() -> T:
        try:
            body = kind.model_validate_json(raw)
        except ValidationError as error:
            if error.error_count() > 1000:  # listing them would hold the GIL for seconds
                raise UserError(f"the body has {error.error_count():,} mistakes") from None
            raise UserError(describe_invalid(error.errors()[:5])) from None
        return work(body)

    return parse_and_work() if len(raw) < _INLINE_BYTES else await asyncio.to_thread(parse_and_work)


async def unless_hung_up(request: Request, answer: Awaitable[Response]) -> Response:
    """Once the body is read, the only message left for a client to send is that it has gone."""
    answering, hang_up = asyncio.ensure_future(answer), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
        return answering.result() if answering.done() else Response(status_code=HUNG_UP)
    finally:
        answering.cancel()
        hang_up.cancel()


class EventStream(StreamingResponse):
    """Ends the generation as soon as the response ends, not when it is next collected."""

    def __init__(self, events: Any, source: AsyncGenerator[Any, None]) -> None:
        super().__init__(
            events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
        self._source = source

    async def __call__(self, *connection: Any) -> None:
        async with contextlib.aclosing(self._source):
            await super().__call__(*connection)
