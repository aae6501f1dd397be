"""Runs a build's tasks: in this process while that is sooner, and otherwise on Ray Data."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from tokenmill.data.build import Task
from tokenmill.data.pieces import Bundle
from tokenmill.errors import UserError
from tokenmill.machine import available_cores
from tokenmill_jobs.console import progress_bar
from tokenmill_jobs.launcher import Launcher

_BUNDLE = TypeAdapter(Bundle)
_RAY_START_SECONDS = 15
_TRIAL_BYTES = 128 << 20


class _Pace(NamedTuple):
    """Of the last bundle that was done in this process."""

    weight: int
    seconds: float
    core_seconds: float


@dataclass(frozen=True)
class TaskRunner:
    launcher: Launcher
    workers: int | None = None  # None: as many as pay

    def __call__(self, title: str, task: Task, bundles: list[Bundle]) -> Iterator[Bundle]:
        if bundles:
            with progress_bar(title, len(bundles)) as show:
                for done, bundle in enumerate(self._run(task, bundles), start=1):
                    show(done, "")
                    yield bundle

    def _run(self, task: Task, bundles: list[Bundle]) -> Iterator[Bundle]:
        waiting, left = bundles[::-1], sum(bundle.weight for bundle in bundles)
        pace: _Pace | None = None
        while waiting and self._stays_here(waiting, left, pace):
            bundle, began, used = waiting.pop(), time.perf_counter(), time.process_time()
            task(bundle)
            pace = _Pace(bundle.weight, time.perf_counter() - began, time.process_time() - used)
            left -= bundle.weight
            yield bundle
        if waiting:
            yield from self._on_ray(task, waiting[::-1])

    def _stays_here(self, waiting: list[Bundle], left: int, pace: _Pace | None) -> bool:
        if not self.launcher.embedded:
            return False
        if self.workers:
            return self.workers == 1
        workers = min(available_cores(), len(waiting))
        if pace is None:
            return workers == 1 or waiting[-1].weight < _TRIAL_BYTES
        saved = (pace.seconds - pace.core_seconds / workers) * left / pace.weight
        return saved < _RAY_START_SECONDS

    def _on_ray(self, task: Task, bundles: list[Bundle]) -> Iterator[Bundle]:
        self.launcher.start()
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        rows = [
            {"place": n, "bundle": _BUNDLE.dump_json(b).decode()} for n, b in enumerate(bundles)
        ]
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
        pool = ray.data.TaskPoolStrategy(self.workers)
        for row in dataset.map(_run_one, fn_kwargs={"task": task}, compute=pool).iter_rows():
            if row["error"]:
                raise UserError(row["error"])
            yield bundles[row["place"]]


def _run_one(row: dict[str, Any], task: Task) -> dict[str, Any]:
    # A mistake comes back as a row: raised, it would be logged with a traceback.
    try:
        task(_BUNDLE.validate_json(row["bundle"]))
    except (UserError, OSError) as error:
        return {"place": row["place"], "error": str(error)}
    return {"place": row["place"], "error": ""}
