"""Serves the API from this process."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from typing import Any

import uvicorn

_DRAIN_SECONDS = 60
_IDLE_SECONDS = 90  # longer than clients keep a connection, so none is closed as it is reused


@contextlib.contextmanager
def listening(app: Any, listener: socket.socket) -> Iterator[None]:
    """On leaving, open requests are finished first."""
    config = uvicorn.Config(
        app,
        log_level="error",
        lifespan="off",
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
    server = uvicorn.Server(config)
    # Off the main thread, uvicorn leaves signals to us. A daemon, so that we can always exit.
    thread = threading.Thread(target=server.run, args=([listener],), name="api", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
