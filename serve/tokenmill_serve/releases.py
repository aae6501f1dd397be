"""Which weights are in service: promoting, rolling back and following a run."""

import asyncio
import functools
import logging
import time
import uuid
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from tokenmill.checkpoint.adapters import with_adapters
from tokenmill.checkpoint.folder import ModelFolder, find_model
from tokenmill.errors import DamagedFile, UserError
from tokenmill.storage import Location
from tokenmill_serve.backend import Backend
from tokenmill_serve.board import LOAD_SECONDS, Board, Version, Wish
from tokenmill_serve.orders import OrderWriter
from tokenmill_serve.settings import ServiceSettings

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 60
_REMEMBERED = 100


class History(BaseModel):
    """What a service keeps over a restart."""

    sources: list[str] = []  # the last is in service
    pinned: bool = False  # by an operator, so it overrules the MODEL that the service is given

    @staticmethod
    def read(file: Location) -> "History":
        try:
            return History.model_validate_json(file.read()) if file.exists() else History()
        except ValidationError:
            raise DamagedFile(
                f"{file} is not a service's state: delete it to start afresh"
            ) from None

    def then(self, source: str) -> list[str]:
        repeated = self.sources[-1:] == [source]
        return self.sources if repeated else [*self.sources, source][-_REMEMBERED:]


class Release(NamedTuple):
    version: Version
    writers: dict[str, OrderWriter]  # by adapter, as each may have its own chat template

    @staticmethod
    def open(name: str, adapters: Mapping[str, str]) -> "Release":
        model = ModelFolder.open(name, weights=False)
        version, adapted = Version.of(model), with_adapters(model, adapters).items()
        return Release(version, {own: OrderWriter(m, version, own) for own, m in adapted})


class Releases:
    def __init__(self, settings: ServiceSettings, board: Board, backend: Backend) -> None:
        self._settings, self._board, self._backend = settings, board, backend
        self._file, self._changing = Location.of(settings.state), asyncio.Lock()
        self._open = functools.partial(Release.open, adapters=settings.engine.adapters)
        self.current = self._open(board.wish().current.source)
        kept = History.read(self._file)
        self._history = History(sources=kept.then(self.current.version.source), pinned=kept.pinned)
        self._post(None)

    async def promote(self, name: str, replaces: str | None = None) -> Version:
        """Promoting the service's own MODEL lifts a pin, so that following goes on."""
        async with self._changing:
            if replaces not in (None, serving := self.current.version.name):
                raise UserError(f"the service has moved on to {serving}: promote it again")
            release = await asyncio.to_thread(self._open, name)
            sources = self._history.then(release.version.source)
            await self._switch(
                release, History(sources=sources, pinned=name != self._settings.model)
            )
            return release.version

    async def roll_back(self) -> Version:
        async with self._changing:
            sources = self._history.sources[:-1]
            while sources:
                try:
                    release = await asyncio.to_thread(self._open, sources[-1])
                except UserError as error:  # a run keeps only its last checkpoints
                    log.warning("Passing over %s: %s", sources.pop(), error)
                else:
                    await self._switch(release, History(sources=sources, pinned=True))
                    return release.version
            raise UserError("no earlier version is left: use `tokenmill promote`")

    @property
    def paused_run(self) -> str | None:
        """The run that would be followed, were it not for an operator's choice."""
        return (
            self._settings.model if self._settings.follow_seconds and self._history.pinned else None
        )

    async def follow(self, seconds: float) -> None:
        tried, retry_at, pause = None, 0.0, _FIRST_RETRY_SECONDS
        while True:
            await asyncio.sleep(seconds)
            async with self._changing:
                if self._history.pinned:
                    continue
                try:
                    newest = str(await asyncio.to_thread(find_model, self._settings.model))
                    is_due = newest != tried or time.monotonic() > retry_at
                    if is_due and newest != self.current.version.source:
                        pause = 2 * pause if newest == tried else _FIRST_RETRY_SECONDS
                        tried, retry_at = newest, time.monotonic() + pause
                        release = await asyncio.to_thread(self._open, newest)
                        await self._switch(release, History(sources=self._history.then(newest)))
                except Exception as error:
                    log.warning("Still serving %s: %s", self.current.version.name, error)

    async def _switch(self, release: Release, history: History) -> None:
        try:
            async with asyncio.timeout(LOAD_SECONDS):
                await self._until_loaded(release.version, self._post(release.version))
            await asyncio.to_thread(self._file.write_json, history.model_dump())
            self.current, self._history = release, history
            log.info("Now serving %s", release.version.name)
        except TimeoutError:
            raise UserError(f"the replicas did not load it in {LOAD_SECONDS} seconds") from None
        except OSError as error:
            raise UserError(
                f"cannot record the choice in {self._file} ({error}): see --state"
            ) from None
        finally:
            self._post(None)

    async def _until_loaded(self, version: Version, attempt: str) -> None:
        while True:
            await self._backend.keep_awake()  # at least one replica must try it
            reports = self._board.reports().values()
            for report in reports:
                if report.failure and report.failure[0] == attempt:
                    raise UserError(f"{version.source} cannot be served: {report.failure[1]}")
            if reports and all(version in report.versions for report in reports):
                return

    def _post(self, candidate: Version | None) -> str:
        wish = Wish(current=self.current.version, candidate=candidate, attempt=uuid.uuid4().hex)
        self._board.post_wish(wish)
        return wish.attempt
