"""The API front over a real engine and a real socket, without Ray."""

import contextlib
import http.client
import socket
from types import SimpleNamespace

import openai

from tokenmill.engine.loading import load_engine
from tokenmill.engine.options import EngineOptions
from tokenmill_serve.api import create_app
from tokenmill_serve.engine_thread import EngineThread
from tokenmill_serve.listener import listening
from tokenmill_serve.settings import ServiceSettings, key_digest

KEY, CONTEXT = "secret", 100_000


@contextlib.contextmanager
def running(model, max_requests=1024, **options):
    engine = load_engine(
        model, EngineOptions(kv_tokens=200_000, threads=1).model_copy(update=options)
    )
    keys = key_digest(KEY), key_digest("second")
    settings = ServiceSettings(model.source, "m", key_digests=keys, max_requests=max_requests)
    app = create_app(model, settings, EngineThread(engine, model))
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0)

    def send(method, path, body=None, key=KEY):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
        connection.request(method, path, body, {"Authorization": f"Bearer {key}"})
        return connection

    with listening(app, listener), client:
        yield SimpleNamespace(client=client, engine=engine, send=send, port=port)
