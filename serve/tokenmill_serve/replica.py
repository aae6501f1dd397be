"""One replica's engines. It has two only while the weights change, and if there is room."""

import asyncio
import contextlib
import gc
import itertools
import logging
from collections.abc import AsyncGenerator

import torch

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.loading import free_memory, load_engine
from tokenmill.engine.options import EngineOptions
from tokenmill.errors import TooLittleMemory, UserError
from tokenmill_serve.backend import NotBegun, Order, Progress, Superseded
from tokenmill_serve.board import Board, Report, Version, Wish
from tokenmill_serve.engine_thread import EngineThread

log = logging.getLogger(__name__)

_BEAT_SECONDS = 0.5


class Replica:
    def __init__(self, name: str, options: EngineOptions, board: Board) -> None:
        self._name, self._options, self._board = name, options, board
        self._memory = free_memory(options)  # each engine is sized as if it were alone
        self._wish, self._beats = board.wish(), itertools.count()
        self._engines = {self._wish.current: self._load(self._wish.current)}
        self._draining: list[EngineThread] = []
        self._failure: tuple[str, str] | None = None
        self._retired_preemptions = 0
        self._post()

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
            await asyncio.sleep(0.1)
        async with contextlib.aclosing(self._engines[order.version].generate(order)) as source:
            async for progress in source:
                yield progress

    async def keep_awake(self) -> None:
        await asyncio.sleep(_BEAT_SECONDS / 2)

    def check_health(self) -> None:
        for engine in [*self._engines.values(), *self._draining]:
            engine.check()
        if self._failure and self._failure[0] == self._wish.attempt and not self._wish.candidate:
            raise NotBegun(f"the version in service cannot be loaded: {self._failure[1]}")

    def report(self) -> Report:
        schedulers = [e.engine.scheduler for e in [*self._engines.values(), *self._draining]]
        used = [1 - s.pool.free / s.pool.size for s in schedulers]
        awaited = [
            sum(len(request.tokens) for request in list(s.waiting))
            / s.pool.block_tokens
            / s.pool.size
            for s in schedulers
        ]
        return Report(
            beat=next(self._beats),
            versions=list(self._engines),
            failure=self._failure,
            running=sum(len(s.running) for s in schedulers),
            waiting=sum(len(s.waiting) for s in schedulers),
            kv_used=max(used, default=0),
            kv_wanted=sum(used) + sum(awaited),
            preemptions=self._retired_preemptions + sum(s.preemptions for s in schedulers),
        )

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
        if wanted in self._engines or (self._failure and self._failure[0] == wish.attempt):
            return
        try:
            self._engines[wanted] = await self._make_room_and_load(wanted)
        except Exception as error:
            log.exception("Could not load %s", wanted.source)
            self._failure = wish.attempt, str(error) or type(error).__name__
        self._post()

    async def _make_room_and_load(self, version: Version) -> EngineThread:
        with contextlib.suppress(TooLittleMemory):
            return await asyncio.to_thread(self._load, version)
        # New orders wait, while those that have begun finish on the old weights.
        while self._engines or self._draining:
            self._retire(set(self._engines))
            await asyncio.sleep(0.05)
        return await asyncio.to_thread(self._load, version)

    def _retire(self, versions: set[Version]) -> None:
        self._draining += [self._engines.pop(version) for version in versions]
        if all(thread.orders for thread in self._draining):
            return
        for thread in [thread for thread in self._draining if not thread.orders]:
            self._draining.remove(thread)
            self._retired_preemptions += thread.engine.scheduler.preemptions
            thread.close()
        gc.collect()
        torch.cuda.empty_cache()

    def _load(self, version: Version) -> EngineThread:
        model = ModelFolder.open(version.source)
        if Version.of(model) != version:
            raise UserError(f"{version.source} has changed since it was chosen: promote it again")
        return EngineThread(load_engine(model, self._options, self._memory), model)
