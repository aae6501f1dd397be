"""Serves the API from this process."""

import contextlib
import logging
import socket
import threading
from collections.abc import Iterator
from typing import Any

import uvicorn

_DRAIN_SECONDS, _CUT_SECONDS = 60, 2
_IDLE_SECONDS = 90  # longer than clients keep a connection, so none is closed as it is reused


@contextlib.contextmanager
def listening(app: Any, listener: socket.socket) -> Iterator[None]:
    """On leaving, open requests may finish first, unless that wait is interrupted."""
    config = uvicorn.Config(app, log_level="error", timeout_keep_alive=_IDLE_SECONDS)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
    server, ended = uvicorn.Server(config), threading.Event()

    def run() -> None:
        server.run([listener])
        ended.set()

    # Off the main thread, uvicorn leaves signals to us. A daemon, so that we can always exit.
    threading.Thread(target=run, name="api", daemon=True).start()
    try:
        yield
    finally:
        server.should_exit = True
        try:
            ended.wait(_DRAIN_SECONDS)
        finally:
            if not ended.is_set():
                logging.disable()  # uvicorn and Ray would trace each request that is cut
                server.force_exit = True
                ended.wait(_CUT_SECONDS)
