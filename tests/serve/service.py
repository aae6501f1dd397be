"""The API front over a real replica and a real socket, without Ray."""

import asyncio
import contextlib
import http.client
import socket
import tempfile
import urllib.request
from types import SimpleNamespace

import openai
from prometheus_client.parser import text_string_to_metric_families

from tokenmill.engine.options import EngineOptions
from tokenmill_serve.app import create_app
from tokenmill_serve.board import Board, Version, Wish
from tokenmill_serve.listener import listening
from tokenmill_serve.replica import Replica
from tokenmill_serve.settings import ServiceSettings, key_digest

KEY, ADMIN_KEY, CONTEXT = "secret", "admin", 100_000


def read_metrics(port, key=KEY):
    """By name and label values."""
    headers = {"Authorization": f"Bearer {key}"}
    with urllib.request.urlopen(
        urllib.request.Request(f"http://127.0.0.1:{port}/metrics", None, headers)
    ) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {(s.name.removeprefix("tokenmill_"), *s.labels.values()): s.value for s in samples}


def _with_replica(app, replica):
    async def both(scope, receive, send):
        running = asyncio.create_task(replica.run()) if scope["type"] == "lifespan" else None
        await app(scope, receive, send)
        if running:
            running.cancel()

    return both


def _started(version, options):
    board = Board({})
    board.post_wish(Wish(current=version))
    replica = Replica("only", options, board)
    asyncio.run(replica.start())
    return board, replica


def deployed_here(settings, first, resources, endpoint, embedded):
    """Stands in for the part of `tokenmill serve` that needs Ray."""
    board, replica = _started(first, settings.engine)
    return listening(
        _with_replica(create_app(settings, board, replica), replica), endpoint.listen()
    )


@contextlib.contextmanager
def running(model, service=(), **options):
    """`service` changes the service's settings, and `options` the engine's."""
    engine = EngineOptions(**{"kv_tokens": 200_000, "threads": 1} | options)
    board, replica = _started(Version.of(model), engine)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0)

    def send(method, path, body=None, key=KEY):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
        connection.request(method, path, body, {"Authorization": f"Bearer {key}"})
        return connection

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model": model.source,
            "name": "m",
            "state": f"{folder}/state.json",
            "admin_digest": key_digest(ADMIN_KEY),
            "key_digests": (key_digest(KEY), key_digest("second")),
        }
        app = create_app(ServiceSettings(**settings | dict(service)), board, replica)
        with listening(_with_replica(app, replica), listener), client:
            yield SimpleNamespace(
                client=client,
                send=send,
                port=port,
                replica=replica,
                engine=next((thread.engine for thread in replica._engines.values()), None),
                metrics=lambda: read_metrics(port),
            )
