"""Scores one task, and sums up its rows."""

import math
import time
from typing import Any

from tokenmill.errors import UserError
from tokenmill.evaluation.contamination import Quotes
from tokenmill.evaluation.kind import Sitting
from tokenmill.evaluation.results import TaskResult
from tokenmill.evaluation.statistics import estimate
from tokenmill.evaluation.tasks import Task


def score_task(task: Task, sitting: Sitting, quotes: Quotes | None = None) -> TaskResult:
    began = time.perf_counter()
    scored, protocol = task.kind.score(task.items, task.shots, sitting)
    rows = [{"row": number} | row for number, row in zip(task.numbers, scored, strict=True)]
    if any(math.isnan(p) for row in rows for p in row.get("logprobs", [row.get("logprob", 0)])):
        raise UserError(
            f"{sitting.subject.name} gives NaN on {task.name}: its weights have diverged"
        )
    metrics = task.kind.metrics
    scores = {name: found for name, m in metrics.items() if (found := estimate(m, rows))}
    overlap: dict[str, Any] | None = None
    if quotes:
        for row, is_quoted in zip(rows, quotes.rows[task.name], strict=True):
            row["in_training_data"] = is_quoted
        clean = [row for row in rows if not row["in_training_data"]]
        apart = {name: found.value for name in scores if (found := estimate(metrics[name], clean))}
        overlap = {"rows": len(rows) - len(clean), "scores_without_them": apart} | quotes.about
    summary = {
        "kind": task.kind_name,
        "rows": len(rows),
        **{name: score.value for name, score in scores.items()},
        "intervals": {name: score.interval for name, score in scores.items()},
        "too_long": sum(row.get("too_long", False) for row in rows),
        "overlap": overlap,
        "protocol": protocol | {"shots": len(task.shots)} | sitting.subject.protocol,
        "file": task.file,
        "fingerprint": task.fingerprint,
        "seconds": round(time.perf_counter() - began, 2),
    }
    return TaskResult(summary, rows)
