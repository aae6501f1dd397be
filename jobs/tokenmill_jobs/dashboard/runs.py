"""What the page knows of each run, kept up to date as it asks."""

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tokenmill.artifacts import fingerprint
from tokenmill.checkpoint.manifest import EVALS, newest_checkpoint
from tokenmill.errors import UserError
from tokenmill.evaluation.results import EvaluationManifest, evaluation_stamps
from tokenmill.storage import Location
from tokenmill.tracking.metrics import METRICS
from tokenmill_jobs.dashboard.discovery import find_runs
from tokenmill_jobs.dashboard.history import History

log = logging.getLogger(__name__)

_READING_SECONDS = 0.5  # for one answer, so that a long run appears while it is being read
_LOCAL_LISTING_SECONDS, _REMOTE_LISTING_SECONDS = 5, 30


class _Pace:
    """Folders change seldom, and an object store charges for each listing."""

    def __init__(self, is_local: bool) -> None:
        self._seconds = _LOCAL_LISTING_SECONDS if is_local else _REMOTE_LISTING_SECONDS
        self._last = -float("inf")

    def is_due(self) -> bool:
        if due := time.monotonic() - self._last >= self._seconds:
            self._last = time.monotonic()
        return due


class Run:
    def __init__(self, folder: Location) -> None:
        self.folder, self.history = folder, History(folder / METRICS)
        self._pace = _Pace(folder.is_local)
        self._config: dict[str, Any] | None = None
        self._scores: dict[str, list[dict[str, Any]]] = {}
        self._score_stamps: dict[str, str] = {}
        self._listed = ""  # changes when the config or the scores do
        self.written = 0.0

    def glance(self) -> None:
        """Notes when the run last logged, without reading it."""
        try:
            self.written = ((self.folder / METRICS).info().mtime_ns or 0) / 1e9
        except OSError as error:
            log.warning("Cannot reach %s: %s", self.folder, error)

    def status(self, deadline: float) -> dict[str, Any]:
        """A run that cannot be read keeps what it had, and does not hide the others."""
        history, problem = self.history, None
        try:
            history.catch_up(deadline)
            self.written = (history.stamp[1] or 0) / 1e9
            if history.share_read == 1 and self._pace.is_due():
                self._read_manifests()
        except (OSError, UserError) as error:
            problem = str(error)
        loss = history.series.get("loss")
        bulky = [list(places.items())[-1:] for places in history.places.values()]
        return {
            "step": history.step,
            "steps": (self._config or {}).get("train.steps"),
            "loss": loss.last if loss else None,
            "share_read": history.share_read,
            "bad_lines": history.bad_lines,
            "problem": problem,
            "curves_version": fingerprint(history.stamp, history.step),
            "details_version": fingerprint(self._listed, bulky),
        }

    def details(self) -> dict[str, Any]:
        return {
            "config": self._config,
            "scores": [score for scores in self._scores.values() for score in scores],
            "steps_with": {key: list(places) for key, places in self.history.places.items()},
        }

    def _read_manifests(self) -> None:
        newest = newest_checkpoint(self.folder)
        self._config = dict(_dotted(newest[1].config)) if newest else None
        stamps = evaluation_stamps(self.folder)
        self._scores = {
            name: self._scores[name]
            if self._score_stamps.get(name) == stamp
            else _scores(self.folder / EVALS / name)
            for name, stamp in stamps.items()
        }
        self._score_stamps = stamps
        self._listed = fingerprint(self._config, stamps)


class Runs:
    def __init__(self, roots: Sequence[Location]) -> None:
        self._roots, self._pace = roots, _Pace(all(root.is_local for root in roots))
        self.by_name: dict[str, Run] = {}

    def statuses(self, shown: Collection[str]) -> list[dict[str, Any]]:
        """Only the runs that are shown are read, so a folder may hold any number."""
        if self._pace.is_due():
            known = {run.folder: run for run in self.by_name.values()}
            found = find_runs(self._roots).items()
            self.by_name = {name: known.get(folder) or Run(folder) for name, folder in found}
            for run in self.by_name.values():
                run.glance()
        deadline = time.monotonic() + _READING_SECONDS
        return [
            (run.status(deadline) if name in shown else {})
            | {"name": name, "idle_s": time.time() - run.written if run.written else None}
            for name, run in self.by_name.items()
        ]


def _dotted(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _scores(folder: Location) -> list[dict[str, Any]]:
    try:
        manifest = EvaluationManifest.find(folder)
    except UserError as error:
        log.warning("Passing over an evaluation: %s", error)
        return []
    step = int(folder.name.removeprefix("step-"))
    return [
        {"step": step, "task": task, "metric": metric, "value": value, "interval": ends}
        for task, metric, value, ends in (manifest.scores() if manifest else ())
    ]
