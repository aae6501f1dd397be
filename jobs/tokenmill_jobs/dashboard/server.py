"""Serves the page, and the runs' numbers to it. It writes nothing."""

import contextlib
import ipaddress
import logging
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.staticfiles import StaticFiles
from pydantic_core import to_json

from tokenmill.errors import UserError
from tokenmill_jobs.dashboard.discovery import checked_roots
from tokenmill_jobs.dashboard.history import BULKY, LAST_STEP
from tokenmill_jobs.dashboard.runs import Run, Runs
from tokenmill_jobs.endpoint import Endpoint
from tokenmill_serve.listener import listening

log = logging.getLogger(__name__)

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

Step = Annotated[int, Query(ge=0, le=LAST_STEP)]


def show_until_stopped(
    folders: Sequence[str], host: str, port: int, allow_open: bool, allowed_hosts: Sequence[str]
) -> None:
    app = create_app(Runs(checked_roots(folders)), [host, socket.gethostname(), *allowed_hosts])
    endpoint = Endpoint(host, port, allow_open=True)  # its own refusal would offer an API key
    with endpoint.listen() as listener:
        if not (allow_open or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            raise UserError(
                f"other machines can reach {host}, and the dashboard has no login: forward the "
                "port with ssh -L instead, or add --allow-open"
            )
        with contextlib.suppress(KeyboardInterrupt), listening(app, listener):
            log.info("The dashboard is at %s", endpoint.url)
            while True:
                time.sleep(0.5)


def create_app(runs: Runs, host_names: Collection[str] = ()) -> FastAPI:
    app, lock = FastAPI(openapi_url=None), threading.Lock()
    our_names = {"localhost", *(name.lower() for name in host_names)}

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        if _is_ours(request.headers.get("host", ""), our_names):
            response = await answer(request)
        else:
            response = PlainTextResponse("Unknown host name: add it with --allow-host NAME", 403)
        response.headers.update(_HEADERS)
        return response

    def named(name: str) -> Run:
        if name not in runs.by_name:
            raise HTTPException(404, "there is no such run")
        return runs.by_name[name]

    @app.get("/api/runs")
    def statuses(shown: Annotated[list[str] | None, Query()] = None) -> Response:
        with lock:
            return _json(runs.statuses(shown or []))

    @app.get("/api/curves")
    def curves(run: str, first: Step = 0, last: Step = LAST_STEP) -> Response:
        with lock:
            series = named(run).history.series
            return _json({key: one.curve(first, last) for key, one in series.items()})

    @app.get("/api/details")
    def details(run: str) -> Response:
        with lock:
            return _json(named(run).details())

    @app.get("/api/row")
    def row(run: str, key: str, step: Step) -> Response:
        with lock, contextlib.suppress(FileNotFoundError):
            if key in BULKY and (line := named(run).history.line(key, step)):
                return Response(line, media_type="application/json")
        raise HTTPException(404, "that step has no such row")

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app


def _is_ours(host_header: str, names: Collection[str]) -> bool:
    """A web site can point its own name at this machine, and then read the answers. It cannot do
    that with a bare address."""
    try:
        name = urlsplit(f"//{host_header}").hostname or ""
        return name in names or ipaddress.ip_address(name) is not None
    except ValueError:
        return False


def _json(value: Any) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), media_type="application/json")
