"""Puts a set of tasks to models, saves the results and shows them."""

import functools
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenmill.artifacts import fingerprint
from tokenmill.checkpoint.lineage import lineage
from tokenmill.checkpoint.manifest import CHECKPOINTS, EVALS, complete_checkpoints
from tokenmill.data.shards import DataManifest
from tokenmill.engine.options import EngineOptions
from tokenmill.errors import UserError
from tokenmill.evaluation.contamination import Quotes, find_quotes
from tokenmill.evaluation.heat_map import draw_heat_map
from tokenmill.evaluation.kind import Sitting
from tokenmill.evaluation.results import TaskResult, claim_results, save_result
from tokenmill.evaluation.scoring import score_task
from tokenmill.evaluation.settings import Settings
from tokenmill.evaluation.subject import Subject, is_url, open_subject
from tokenmill.evaluation.tasks import Task, read_tasks
from tokenmill.storage import Location
from tokenmill_jobs.console import print_table, progress_bar

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    model: str
    folder: Location
    results: dict[str, TaskResult]

    def report(self) -> dict[str, Any]:
        tasks = {name: result.summary for name, result in self.results.items()}
        return {"model": self.model, "results": str(self.folder), "tasks": tasks}


@dataclass
class Exam:
    files: Sequence[str]
    settings: Settings
    engine: EngineOptions = field(default_factory=EngineOptions)
    key: str | None = field(default=None, repr=False)
    judge: str | None = None
    judge_key: str | None = field(default=None, repr=False)
    shards: Sequence[str] = ()
    scan_tokens: int = 200_000_000
    _quotes: dict[tuple[str, ...], Quotes] = field(default_factory=dict)

    @functools.cached_property
    def tasks(self) -> list[Task]:
        tasks = read_tasks(self.files, self.settings)
        for task in tasks:
            task.kind.check(has_judge=self.judge is not None)
        return tasks

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        return {task.name: task.fingerprint for task in self.tasks}

    def sit(self, model: str, out: str | None = None, replace: bool = False) -> Outcome:
        """Each task is saved as soon as it is scored."""
        tasks, subject = self.tasks, open_subject(model, self.engine, self.key)
        judge, folder = self._judge, Location.of(out or self._default_folder(model, subject))
        quotes, results = self._quotes_for(subject), {}
        claim_results(folder, subject.identity, {} if replace else self.fingerprints)
        for task in tasks:
            results[task.name] = result = self._score(task, subject, judge, quotes)
            if task.kind_name == "needle":
                draw_heat_map(result.rows, task.name, picture := folder / f"{task.name}.png")
                result.summary["heat_map"] = str(picture)
            save_result(folder, subject.name, subject.identity, task.name, result)
        return Outcome(subject.name, folder, results)

    def _score(
        self, task: Task, subject: Subject, judge: Subject | None, quotes: Quotes | None
    ) -> TaskResult:
        with progress_bar(f"Scoring ({task.kind_name})", len(task.items)) as show:
            done = 0.0

            def advance(count: float) -> None:
                nonlocal done
                if round(done) < round(done := done + count):
                    show(round(done), task.name)

            return score_task(task, Sitting(subject, self.settings, advance, judge), quotes)

    @functools.cached_property
    def _judge(self) -> Subject | None:
        options = EngineOptions(device=self.engine.device)
        return open_subject(self.judge, options, self.judge_key) if self.judge else None

    def _default_folder(self, model: str, subject: Subject) -> str:
        """Other weights, rows or settings get another, so that nothing is overwritten."""
        name = re.sub(r"[^\w.-]+", "-", re.split("[/#]", model.rstrip("/"))[-1]).strip(".-")
        made_by = (
            subject.identity,
            subject.protocol,
            self.settings.model_dump(),
            self.judge,
            self.fingerprints,
        )
        return f"{EVALS}/{name or 'model'}-{fingerprint(made_by)[:8]}"

    def _quotes_for(self, subject: Subject) -> Quotes | None:
        folders = tuple(self.shards or _own_shards(subject))
        if not (folders and self.scan_tokens):
            return None
        if folders not in self._quotes:
            self._quotes[folders] = find_quotes(self.tasks, folders, self.scan_tokens)
            if (share := self._quotes[folders].about["share_scanned"]) < 1:
                log.warning(
                    "Overlap is with %.3g%% of the training data: see --scan-tokens", 100 * share
                )
        return self._quotes[folders]


def _own_shards(subject: Subject) -> list[str]:
    ancestors = [] if is_url(subject.name) else lineage(Location.of(subject.name))
    found = []
    for folder in dict.fromkeys(f for ancestor in ancestors for f in ancestor.shard_folders):
        try:
            DataManifest.read(Location.of(folder))
            found.append(folder)
        except (UserError, OSError):
            log.warning("The shards in %s cannot be read, so overlap with them is unknown", folder)
    return found


def evaluate_run(name: str, exam: Exam) -> dict[str, Any]:
    run = Location.of(name)
    if not (run / CHECKPOINTS).is_folder():
        raise UserError(f"--each-checkpoint needs a run folder, and {name} is none")
    folders = sorted(folder for folder, _ in complete_checkpoints(run))
    outcomes = {f.name: exam.sit(str(f), str(run / EVALS / f.name)) for f in folders}
    return {"checkpoints": {step: outcome.report() for step, outcome in outcomes.items()}}


def shown_interval(interval: Sequence[float] | None, sign: str = "") -> str:
    return " to ".join(f"{end:{sign}.4g}" for end in interval) if interval else ""


def print_scores(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report), flush=True)
        return
    for own in report.get("checkpoints", {"": report}).values():
        lines = []
        for name, task in own["tasks"].items():
            first = [name, task["kind"], f"{task['rows']:,}"]
            for metric, interval in task["intervals"].items():
                lines.append([*first, metric, f"{task[metric]:.4f}", shown_interval(interval)])
                first = [""] * len(first)
            if task["too_long"]:
                log.warning("%s: %d rows are too long for the model", name, task["too_long"])
            if task["overlap"] and task["overlap"]["rows"]:
                log.warning("%s: the training data quotes %d rows", name, task["overlap"]["rows"])
        print_table(["task", "kind", "rows", "metric", "score", "95% interval"], lines)
        print(f"results: {own['results']}", flush=True)
