"""The API front: which routes there are, and which key each needs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from tokenmill_serve.backend import Backend
from tokenmill_serve.board import Board, Version
from tokenmill_serve.connections import Outcomes, key_check, with_body
from tokenmill_serve.errors import error_response
from tokenmill_serve.metrics import Metrics
from tokenmill_serve.protocol import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from tokenmill_serve.releases import Releases
from tokenmill_serve.responses_protocol import ResponsesBody
from tokenmill_serve.routes import Routes
from tokenmill_serve.settings import ServiceSettings

_PAGE = {"index.html": "html", "page.js": "javascript", "page.css": "css"}
_PAGE_POLICY = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"
}


class _Promotion(Body):
    model: str
    replaces: str | None = None  # the version that it was compared with


def create_app(settings: ServiceSettings, board: Board, backend: Backend) -> FastAPI:
    releases = Releases(settings, board, backend)
    metrics = Metrics(board, lambda: releases.current.version.name)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(_listen_to(board))]
        if settings.follow_seconds:
            tasks.append(asyncio.create_task(releases.follow(settings.follow_seconds)))
        yield
        for task in tasks:
            task.cancel()

    app = FastAPI(
        title="tokenmill",
        version=version("tokenmill"),
        docs_url=None,  # both load assets from elsewhere
        redoc_url=None,
        lifespan=lifespan,
        exception_handlers={HTTPException: error_response},
    )
    app.add_middleware(Outcomes, on_error=lambda status: metrics.errors.labels(status).inc())

    @app.get("/health")
    async def health() -> Response:
        """It wakes no replica. A service that may scale to zero can answer without one."""
        able = [report.can_serve for report in board.reports().values()]
        if not any(able) and (able or settings.scaling.least):
            raise HTTPException(503, "no engine is ready")
        return JSONResponse({"status": "ok"})

    keyed = APIRouter(dependencies=[Depends(key_check(settings.key_digests, "API"))])

    @keyed.get("/metrics")
    async def figures() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    schemas = _add_model_routes(keyed, Routes(settings, releases, backend, metrics))
    app.include_router(keyed)
    app.include_router(_admin_routes(settings, releases), include_in_schema=False)
    described = app.openapi()
    described["components"]["schemas"] |= schemas
    app.openapi = lambda: described  # type: ignore[method-assign]
    for name, language in _PAGE.items():
        text = Path(__file__).with_name("page").joinpath(name).read_bytes()
        path = "/" + name.removesuffix("index.html")
        app.add_route(path, _constant(text, f"text/{language}"), include_in_schema=False)
    return app


async def _listen_to(board: Board) -> None:
    """A replica is known to be dead only by its silence."""
    while True:
        board.reports()
        await asyncio.sleep(2)


def _constant(text: bytes, media_type: str) -> Any:
    async def route(request: Request) -> Response:
        return Response(text, 200, _PAGE_POLICY, media_type)

    return route


def _add_model_routes(router: APIRouter, routes: Routes) -> dict[str, Any]:
    """Returns the schemas of the bodies, which are read by hand: they have a limit, and curl calls
    them forms."""
    router.get("/v1/models")(routes.models)
    router.get("/v1/models/{name:path}")(routes.model)
    posts: dict[str, tuple[Any, type[Body]]] = {
        "/v1/completions": (routes.completions, CompletionBody),
        "/v1/chat/completions": (routes.chat, ChatBody),
        "/v1/responses": (routes.responses, ResponsesBody),
        "/tokenize": (routes.tokenize, TokenizeBody),
        "/detokenize": (routes.detokenize, DetokenizeBody),
    }
    references, schemas = models_json_schema(
        [(kind, "validation") for _, kind in posts.values()],
        ref_template="#/components/schemas/{model}",
    )
    for path, (route, kind) in posts.items():
        content = {"application/json": {"schema": references[kind, "validation"]}}
        router.post(path, openapi_extra={"requestBody": {"required": True, "content": content}})(
            route
        )
    return schemas["$defs"]


def _admin_routes(settings: ServiceSettings, releases: Releases) -> APIRouter:
    router = APIRouter(dependencies=[Depends(key_check([settings.admin_digest], "admin"))])

    def outcome(version: Version) -> Response:
        return JSONResponse(version.model_dump() | {"paused_run": releases.paused_run})

    # Shielded: a change goes on if the operator's connection drops.
    @router.post("/admin/promote")
    async def promote(request: Request) -> Response:
        body = await with_body(request, _Promotion, lambda body: body)
        return outcome(await asyncio.shield(releases.promote(body.model, body.replaces)))

    @router.post("/admin/describe")
    async def describe() -> Response:
        rounding = settings.engine.model_dump(include={"quantize", "kv_dtype"})
        return JSONResponse(releases.current.version.model_dump() | {"rounding": rounding})

    @router.post("/admin/rollback")
    async def roll_back() -> Response:
        return outcome(await asyncio.shield(releases.roll_back()))

    return router
