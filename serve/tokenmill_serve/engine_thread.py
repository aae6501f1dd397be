"""Runs an engine on its own thread, and hands its tokens to coroutines that turn them into text."""

import asyncio
import contextlib
import dataclasses
import math
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.engine import Engine
from tokenmill.engine.grammar import Grammars
from tokenmill.engine.request import Output, Request
from tokenmill_serve.backend import NotBegun, Order, Progress
from tokenmill_serve.choices import Choices

# A chunk costs three processes as much as a token costs the engine, so chunks are coalesced: the
# more streams, the longer. All go out together, while those processes' code is in cache.
_SECONDS_PER_STREAM, _MIN_SECONDS, _MAX_SECONDS = 0.015, 0.05, 0.25
STUCK_SECONDS = 300  # for one step
_COMPILERS = ThreadPoolExecutor(2, "grammars")


@dataclass(eq=False)
class _Listener:
    deliver: Callable[[list[Output] | Exception], object]
    eager: bool
    outputs: list[Output] = field(default_factory=list)
    begun: bool = False  # the first token goes out at once


class EngineThread:
    def __init__(self, engine: Engine, model: ModelFolder) -> None:
        self.engine, self._tokenizer = engine, model.tokenizer
        # A grammar allows the stop tokens, which an adapter may add to.
        self._grammars = {
            adapter: Grammars(dataclasses.replace(model, stop_tokens=stop_tokens))
            for adapter, stop_tokens in engine.stop_tokens.items()
        }
        # Without a listener, the requests are to be ended. None ends the thread.
        self._inbox = queue.SimpleQueue[tuple[Sequence[Request], _Listener | None] | None]()
        self._listeners: dict[Request, _Listener] = {}
        self._open: set[_Listener] = set()  # the same, but the event loop's to change
        self._next_flush, self._step_began = 0.0, math.inf
        self._failure: Exception | None = None
        self.orders = 0
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raises if the engine has failed or is stuck, and then ends the orders that wait on it."""
        if time.monotonic() - self._step_began > STUCK_SECONDS:
            self._failure = TimeoutError(f"a step has taken over {STUCK_SECONDS} seconds")
        if self._failure:
            self._fail_orders(self._failure)
            raise NotBegun(f"the engine has failed: {self._failure!r}") from self._failure

    def close(self) -> None:
        """Frees the engine, once it has no orders."""
        self._inbox.put(None)
        self._thread.join(1)
        del self.engine

    async def generate(self, order: Order) -> AsyncGenerator[Progress, None]:
        self.check()
        self.orders += 1
        try:
            async with contextlib.aclosing(self._generate(order)) as source:
                async for progress in source:
                    yield progress
        finally:
            self.orders -= 1

    async def _generate(self, order: Order) -> AsyncGenerator[Progress, None]:
        loop, matcher = asyncio.get_running_loop(), None
        if order.grammar:
            grammars = self._grammars[order.params.adapter]
            matcher = await loop.run_in_executor(_COMPILERS, grammars.compile, order.grammar)
        settings = order.params, order.alternatives, order.score_prompt, matcher
        requests = [r for prompt in order.prompts for r in self.engine.requests(prompt, *settings)]
        choices = Choices(order, requests, self._tokenizer)
        arrivals: asyncio.Queue[list[Output] | Exception] = asyncio.Queue()
        listener = _Listener(
            lambda item: loop.call_soon_threadsafe(arrivals.put_nowait, item),
            eager=order.stream or bool(order.stop),
        )
        self._open.add(listener)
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
            self._open.remove(listener)
            self._inbox.put((requests, None))

    def _run(self) -> None:
        try:
            while True:
                while self.engine.scheduler.idle or not self._inbox.empty():
                    if (message := self._inbox.get()) is None:
                        return
                    self._accept(*message)
                self._step_began = time.monotonic()
                self._step()
                self._step_began = math.inf
        except Exception as error:
            self._failure = error
            self._fail_orders(error)

    def _fail_orders(self, error: Exception) -> None:
        for listener in list(self._open):
            listener.deliver(error)

    def _accept(self, requests: Sequence[Request], listener: _Listener | None) -> None:
        for request in requests:
            if listener:
                self._listeners[request] = listener
                self.engine.scheduler.add(request)
            else:
                self._listeners.pop(request, None)
                self.engine.scheduler.remove(request)

    def _step(self) -> None:
        outputs, ready = self.engine.step(), set()
        if flush := time.monotonic() >= self._next_flush:
            pause = _SECONDS_PER_STREAM * len(self.engine.scheduler.running)
            self._next_flush = time.monotonic() + min(max(pause, _MIN_SECONDS), _MAX_SECONDS)
        for output in outputs:
            listener = self._listeners[output.request]
            listener.outputs.append(output)
            if output.finish_reason or (listener.eager and flush) or not listener.begun:
                ready.add(listener)
        for listener in ready:
            listener.deliver(listener.outputs)
            listener.outputs, listener.begun = [], True
