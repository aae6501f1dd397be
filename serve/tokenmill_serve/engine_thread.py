"""Runs an engine on its own thread, and hands its tokens to coroutines that turn them into text."""

import asyncio
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.engine import Engine
from tokenmill.engine.grammar import Grammars
from tokenmill.engine.request import Output, Request
from tokenmill_serve.backend import Order, Progress
from tokenmill_serve.choices import Choices

# A chunk costs three processes as much as a token costs the engine, so chunks are coalesced: the
# more streams, the longer. All go out together, while those processes' code is in cache.
_SECONDS_PER_STREAM, _MIN_SECONDS, _MAX_SECONDS = 0.015, 0.05, 0.25


@dataclass(eq=False)
class _Listener:
    deliver: Callable[[list[Output] | Exception], object]
    eager: bool
    outputs: list[Output] = field(default_factory=list)
    begun: bool = False  # the first token goes out at once


class EngineThread:
    def __init__(self, engine: Engine, model: ModelFolder) -> None:
        self._engine, self._tokenizer, self._grammars = engine, model.tokenizer, Grammars(model)
        # Without a listener, the requests are to be ended.
        self._inbox: queue.SimpleQueue[tuple[Sequence[Request], _Listener | None]]
        self._inbox = queue.SimpleQueue()
        self._listeners: dict[Request, _Listener] = {}
        self._next_flush = 0.0
        self.failure: Exception | None = None
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    async def is_ready(self) -> bool:
        return self.failure is None

    async def generate(self, order: Order) -> AsyncGenerator[Progress, None]:
        matcher = None
        if order.grammar:
            matcher = await asyncio.to_thread(self._grammars.compile, order.grammar)
        settings = order.params, order.alternatives, order.score_prompt, matcher
        requests = [r for prompt in order.prompts for r in self._engine.requests(prompt, *settings)]
        choices, loop = Choices(order, requests, self._tokenizer), asyncio.get_running_loop()
        arrivals: asyncio.Queue[list[Output] | Exception] = asyncio.Queue()
        listener = _Listener(
            lambda item: loop.call_soon_threadsafe(arrivals.put_nowait, item),
            eager=order.stream or bool(order.stop),
        )
        self._inbox.put((requests, listener))
        try:
            while not choices.done:
                outputs = await arrivals.get()
                if isinstance(outputs, Exception):
                    raise RuntimeError("the engine failed") from outputs
                if stopped := choices.add(outputs):
                    self._inbox.put((stopped, None))
                if order.stream and not choices.done:
                    yield choices.take()
            yield choices.take()
        finally:
            self._inbox.put((requests, None))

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

    def _accept(self, requests: Sequence[Request], listener: _Listener | None) -> None:
        for request in requests:
            if listener:
                self._listeners[request] = listener
                self._engine.scheduler.add(request)
            else:
                self._listeners.pop(request, None)
                self._engine.scheduler.remove(request)

    def _step(self) -> None:
        outputs, ready = self._engine.step(), set()
        if flush := time.monotonic() >= self._next_flush:
            pause = _SECONDS_PER_STREAM * len(self._engine.scheduler.running)
            self._next_flush = time.monotonic() + min(max(pause, _MIN_SECONDS), _MAX_SECONDS)
        for output in outputs:
            listener = self._listeners[output.request]
            listener.outputs.append(output)
            if output.finish_reason or (listener.eager and (flush or not listener.begun)):
                ready.add(listener)
        for listener in ready:
            listener.deliver(listener.outputs)
            listener.outputs, listener.begun = [], True
