"""Compares two models, and lets that decide a promotion."""

import dataclasses
import json
import logging
import sys
from typing import Any

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.errors import UserError
from tokenmill.evaluation.comparison import compare_results
from tokenmill.evaluation.results import EvaluationManifest, TaskResult, read_results
from tokenmill.evaluation.subject import is_url, open_subject
from tokenmill.storage import Location
from tokenmill_jobs.admin_job import ask_service, send_order
from tokenmill_jobs.console import print_result, print_table
from tokenmill_jobs.eval_job import Exam, shown_interval
from tokenmill_serve.board import Version

log = logging.getLogger(__name__)


def compare_models(a: str, b: str, exam: Exam, tolerance: float) -> dict[str, Any]:
    if exam.key and len({tuple(name.split("/")[:3]) for name in (a, b) if is_url(name)}) > 1:
        raise UserError("one key would go to two servers: `eval` each, and compare the results")
    saved = [
        None if is_url(name) else EvaluationManifest.find(Location.of(name)) for name in (a, b)
    ]
    for name, manifest in zip((a, b), saved, strict=True):  # both, before an hour goes into one
        if not (manifest or exam.files):
            raise UserError(f"{name} is not a folder of results: for a model, name the task files")
        if not manifest:
            open_subject(name, exam.engine, exam.key)
    (a, before), (b, after) = _results(a, saved[0], exam), _results(b, saved[1], exam)
    return {"a": a, "b": b} | compare_results(before, after, tolerance)


def _results(
    name: str, saved: EvaluationManifest | None, exam: Exam
) -> tuple[str, dict[str, TaskResult]]:
    if saved is None:
        outcome = exam.sit(name)
        return outcome.model, outcome.results
    results = read_results(Location.of(name), saved)
    wanted = [task.name for task in exam.tasks] or list(results)
    if missing := [task for task in wanted if task not in results]:
        raise UserError(f"{name} has no results of {missing[0]}")
    return saved.model, {task: results[task] for task in wanted}


def end_with(comparison: dict[str, Any], as_json: bool) -> None:
    """Shows it, and exits with 1 on a regression."""
    if as_json:
        print(json.dumps(comparison), flush=True)
    else:
        _print_comparison(comparison)
    if worse := comparison["regressions"]:
        log.warning("%s is worse than %s on %s", comparison["b"], comparison["a"], ", ".join(worse))
        sys.exit(1)


def _print_comparison(comparison: dict[str, Any]) -> None:
    lines = []
    for name, task in comparison["tasks"].items():
        for metric, found in task["metrics"].items():
            is_first = metric == task["headline"]
            scores = f"{found['a']:.4f}", f"{found['b']:.4f}", f"{found['difference']:+.4f}"
            interval = shown_interval(found["interval"], "+")
            lines.append([name * is_first, metric, *scores, interval, task["verdict"] * is_first])
        for key, (first, second) in task["protocol_differences"].items():
            log.warning("%s: %s is %s for A, and %s for B", name, key, first, second)
    print_result({"A": comparison["a"], "B": comparison["b"]}, as_json=False)
    print_table(["task", "metric", "A", "B", "B - A", "95% interval", "B is"], lines)


def promote_through_gate(
    model: str, exam: Exam, tolerance: float, url: str, key: str | None, as_json: bool
) -> None:
    """Both are scored here, rounded as the service rounds them. What was scored is promoted."""
    serving = ask_service(url, key, "describe")
    if Version.of(ModelFolder.open(serving["source"])).name != serving["name"]:
        raise UserError(f"{serving['source']} has changed since it was put into service")
    candidate = Version.of(ModelFolder.open(model)).source
    exam = dataclasses.replace(exam, engine=exam.engine.model_copy(update=serving["rounding"]))
    comparison = compare_models(serving["source"], candidate, exam, tolerance)
    if comparison["regressions"]:
        log.warning("The gate stays shut: %s goes on serving", serving["name"])
    if comparison["regressions"] or not as_json:
        end_with(comparison, as_json)
    promoted = send_order(url, key, "promote", model=candidate, replaces=serving["name"])
    print_result(promoted | (comparison if as_json else {}), as_json)
