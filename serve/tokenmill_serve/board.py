"""How the front and the replicas agree on weights: each posts its part to a shared board.

The front posts the version to serve, and a candidate to load beside it. Each replica posts what it
has. So a replica that starts or dies in the middle of a change needs no special care.
"""

import time
from collections.abc import MutableMapping

from pydantic import BaseModel, ConfigDict

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.manifest import CHECKPOINTS

_WISH, _REPORT = "wish", "report/"
_SILENT_SECONDS = 8
LOAD_SECONDS = 1800


class Version(BaseModel):
    model_config = ConfigDict(frozen=True)

    source: str
    name: str  # as replies give it. It changes with the files, and shows no path

    @staticmethod
    def of(model: ModelFolder) -> "Version":
        location = model.location
        if str(location) != model.source:  # from the Hub, where a folder is named for its commit
            hub = model.source.partition("@")[0]
            return Version(source=f"{hub}@{location.name}", name=f"{hub}@{location.name[:12]}")
        run = f"{location.parent.parent.name}/" if location.parent.name == CHECKPOINTS else ""
        name = f"{run}{location.name}@{model.fingerprint()[:12]}"
        return Version(source=model.source, name=name)


class Wish(BaseModel):
    current: Version
    candidate: Version | None = None
    attempt: str = ""  # new for each change, so that an earlier failure does not count against it


class Report(BaseModel):
    beat: int  # rises for as long as the replica lives
    versions: list[Version]
    failure: tuple[str, str] | None  # an attempt, and why its version could not be loaded
    can_serve: bool  # unless that failure was of the version in service
    running: int
    waiting: int
    kv_used: float  # a share of the cache
    kv_wanted: float  # with what the waiting requests need
    preemptions: int


class Board:
    def __init__(self, entries: MutableMapping[str, bytes]) -> None:
        self._entries = entries
        self._heard: dict[str, tuple[int, float]] = {}  # by our own clock, as nodes' clocks differ

    def wish(self) -> Wish:
        return Wish.model_validate_json(self._entries[_WISH])

    def post_wish(self, wish: Wish) -> None:
        self._entries[_WISH] = wish.model_dump_json().encode()

    def post_report(self, replica: str, report: Report | None) -> None:
        if report:
            self._entries[_REPORT + replica] = report.model_dump_json().encode()
        else:
            self._entries.pop(_REPORT + replica, None)

    def clear(self) -> None:
        self._entries.clear()

    def reports(self) -> dict[str, Report]:
        """Of the replicas that are alive."""
        reports, heard, now = {}, {}, time.monotonic()
        for key in list(self._entries):
            if key.startswith(_REPORT) and (posted := self._entries.get(key)):
                replica, report = key.removeprefix(_REPORT), Report.model_validate_json(posted)
                beat, since = self._heard.get(replica, (None, now))
                since = since if beat == report.beat else now
                if now - since > _SILENT_SECONDS:
                    self.post_report(replica, None)
                else:
                    reports[replica], heard[replica] = report, (report.beat, since)
        self._heard = heard
        return reports
