"""Runs an engine on its own thread, and hands its tokens to coroutines."""

import asyncio
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from tokenmill.engine.engine import Engine
from tokenmill.engine.request import Request, SamplingParams
from tokenmill_serve.backend import TokenChunk

# A chunk costs three processes far more than a token costs the engine, so chunks are coalesced.
# The more streams there are, the longer each waits.
_SECONDS_PER_STREAM, _MIN_SECONDS, _MAX_SECONDS = 0.015, 0.05, 0.25


@dataclass
class _Listener:
    deliver: Callable[[TokenChunk | Exception], object]
    eager: bool
    tokens: list[int] = field(default_factory=list)
    due: float = 0  # so the first token goes out at once


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: queue.SimpleQueue[tuple[Request, _Listener | None]] = queue.SimpleQueue()
        self._listeners: dict[Request, _Listener] = {}
        self.failure: Exception | None = None
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    async def is_ready(self) -> bool:
        return self.failure is None

    async def generate(
        self, prompt: list[int], params: SamplingParams, eager: bool
    ) -> AsyncGenerator[TokenChunk, None]:
        request, loop = self._engine.request(prompt, params), asyncio.get_running_loop()
        arrivals: asyncio.Queue[TokenChunk | Exception] = asyncio.Queue()
        listener = _Listener(
            lambda item: loop.call_soon_threadsafe(arrivals.put_nowait, item), eager
        )
        self._inbox.put((request, listener))
        try:
            while True:
                chunk = await arrivals.get()
                if isinstance(chunk, Exception):
                    raise RuntimeError("the engine failed") from chunk
                yield chunk
                if chunk.finish_reason:
                    return
        finally:
            self._inbox.put((request, None))

    def _run(self) -> None:
        try:
            while True:
                while self._engine.scheduler.idle or not self._inbox.empty():
                    self._accept(*self._inbox.get())
                self._step()
        except Exception as error:
            self.failure = error
        for waiting in self._listeners.values():
            waiting.deliver(self.failure)
        while True:  # until the replica is replaced
            if listener := self._inbox.get()[1]:
                listener.deliver(self.failure)

    def _accept(self, request: Request, listener: _Listener | None) -> None:
        if listener:
            self._listeners[request] = listener
            self._engine.scheduler.add(request)
        else:
            del self._listeners[request]
            self._engine.scheduler.remove(request)

    def _step(self) -> None:
        outputs = self._engine.step()
        now = time.monotonic()
        pause = min(max(_SECONDS_PER_STREAM * len(outputs), _MIN_SECONDS), _MAX_SECONDS)
        for request, token, reason in outputs:
            listener = self._listeners[request]
            listener.tokens.append(token)
            if reason or (listener.eager and now >= listener.due):
                listener.deliver(TokenChunk(listener.tokens, reason))
                listener.tokens, listener.due = [], now + pause
