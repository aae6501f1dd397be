"""One replica's engines. It has two only while the weights change, and if there is room."""

import asyncio
import contextlib
import itertools
import logging
import math
import operator
import time
from collections.abc import AsyncGenerator

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.engine import Engine
from tokenmill.engine.loading import free_memory, load_engine, release_memory
from tokenmill.engine.options import EngineOptions
from tokenmill.errors import TooLittleMemory, UserError
from tokenmill_serve.backend import NotBegun, Order, Progress, Superseded
from tokenmill_serve.board import LOAD_SECONDS, Board, Report, Version, Wish
from tokenmill_serve.engine_thread import EngineThread

log = logging.getLogger(__name__)

_BEAT_SECONDS, _RETRY_SECONDS = 0.5, 15


class Replica:
    def __init__(self, name: str, options: EngineOptions, board: Board) -> None:
        self._name, self._options, self._board = name, options, board
        self._memory = 0.0  # what was free with no engine. Each is sized as if it were alone
        self._wish, self._beats = board.wish(), itertools.count()
        self._engines: dict[Version, EngineThread] = {}
        self._draining: list[EngineThread] = []
        self._failure: tuple[str, str] | None = None
        self._unloadable: Version | None = None
        self._retry_at, self._load_began, self._retired_preemptions = 0.0, math.inf, 0

    async def start(self) -> None:
        """It stays up without weights if it cannot load them, so that a promotion can mend that."""
        await self._change(self._wish.model_copy(update={"candidate": None}))

    async def run(self) -> None:
        """Keeps to the front's wish. It goes on reporting while it loads."""
        change = None
        try:
            while True:
                self._wish = self._board.wish()
                if change is None or change.done():
                    change = asyncio.create_task(self._change(self._wish))
                self._post()
                await asyncio.sleep(_BEAT_SECONDS)
        finally:
            self._board.post_report(self._name, None)

    async def generate(self, order: Order) -> AsyncGenerator[Progress, None]:
        while order.version not in self._engines:
            wish = self._board.wish()
            if order.version != wish.current:
                raise Superseded
            self.check_health()
            if not self._can_serve():
                raise NotBegun(
                    f"no replica can load the model: {self._failure and self._failure[1]}"
                )
            await asyncio.sleep(0.1)
        async with contextlib.aclosing(self._engines[order.version].generate(order)) as source:
            async for progress in source:
                yield progress

    async def keep_awake(self) -> None:
        await asyncio.sleep(_BEAT_SECONDS / 2)

    def check_health(self) -> None:
        for engine in [*self._engines.values(), *self._draining]:
            engine.check()
        if time.monotonic() - self._load_began > LOAD_SECONDS and not self._engines:
            raise NotBegun(f"loading has taken over {LOAD_SECONDS} seconds")

    def report(self) -> Report:
        schedulers = [e.engine.scheduler for e in [*self._engines.values(), *self._draining]]
        used = [1 - s.pool.free / s.pool.size for s in schedulers]
        queued = [sum(len(request.tokens) for request in list(s.waiting)) for s in schedulers]
        capacities = [s.pool.size * s.pool.block_tokens for s in schedulers]
        return Report(
            beat=next(self._beats),
            versions=list(self._engines),
            failure=self._failure,
            can_serve=self._can_serve(),
            running=sum(len(s.running) for s in schedulers),
            waiting=sum(len(s.waiting) for s in schedulers),
            kv_used=max(used, default=0),
            kv_wanted=sum(used) + sum(map(operator.truediv, queued, capacities)),
            preemptions=self._retired_preemptions + sum(s.preemptions for s in schedulers),
        )

    def _can_serve(self) -> bool:
        return self._wish.current != self._unloadable

    def _post(self) -> None:
        try:
            self.check_health()
        except NotBegun:
            self._board.post_report(self._name, None)
        else:
            self._board.post_report(self._name, self.report())

    async def _change(self, wish: Wish) -> None:
        self._retire(self._engines.keys() - {wish.current, wish.candidate})
        wanted = wish.candidate or wish.current
        failed = self._failure and self._failure[0] == wish.attempt
        if wanted in self._engines or (
            failed and (wish.candidate or time.monotonic() < self._retry_at)
        ):
            return
        self._load_began = time.monotonic()
        try:
            self._engines[wanted], self._unloadable = await self._make_room_and_load(wanted), None
        except Exception as error:
            log.exception("Could not load %s", wanted.source)
            self._failure = wish.attempt, str(error) or type(error).__name__
            self._unloadable = self._unloadable if wish.candidate else wanted
        self._retry_at, self._load_began = time.monotonic() + _RETRY_SECONDS, math.inf
        self._post()

    async def _make_room_and_load(self, version: Version) -> EngineThread:
        model = await asyncio.to_thread(_open, version)
        if self._engines or self._draining:
            with contextlib.suppress(TooLittleMemory):
                return EngineThread(await self._load(model, self._options), model)
            await self._before_giving_up_engines(model)
        # New orders wait, while those that have begun finish on the old weights.
        while self._engines or self._draining:
            self._retire(set(self._engines))
            await asyncio.sleep(0.05)
        release_memory()
        self._memory = free_memory(self._options)
        return EngineThread(await self._load(model, self._options), model)

    async def _before_giving_up_engines(self, model: ModelFolder) -> None:
        """Proves the new weights with a tiny cache, or else that the old ones could come back."""
        try:
            await self._load(model, self._options.model_copy(update={"kv_tokens": 1}))
        except TooLittleMemory:
            for version in list(self._engines):
                await asyncio.to_thread(_open, version)

    async def _load(self, model: ModelFolder, options: EngineOptions) -> Engine:
        return await asyncio.to_thread(load_engine, model, options, self._memory)

    def _retire(self, versions: set[Version]) -> None:
        self._draining += [self._engines.pop(version) for version in versions]
        if all(thread.orders for thread in self._draining):
            return
        for thread in [thread for thread in self._draining if not thread.orders]:
            self._draining.remove(thread)
            self._retired_preemptions += thread.engine.scheduler.preemptions
            thread.close()
        release_memory()


def _open(version: Version) -> ModelFolder:
    model = ModelFolder.open(version.source)
    if Version.of(model) != version:
        raise UserError(f"{version.source} has changed since it was chosen: promote it again")
    return model
