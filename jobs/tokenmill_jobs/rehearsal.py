"""Goes once through all that a run will do, at its real sizes, and keeps nothing."""

import dataclasses
import time
import uuid
from typing import Any

from tokenmill.checkpoint.manifest import file_sizes
from tokenmill.tracking.metrics import read_metrics
from tokenmill.training.config import EvalSection
from tokenmill.training.plan import Plan
from tokenmill_jobs.checkpoint_evals import check_evaluations
from tokenmill_jobs.eval_job import Exam
from tokenmill_jobs.launcher import Launcher
from tokenmill_jobs.train_job import run_training

_SAVE_AT, _END_AT, _ROWS = 3, 4, 4


def run_rehearsal(launcher: Launcher, plan: Plan) -> dict[str, Any]:
    """It writes where the run would, so that the storage is tried too."""
    check_evaluations(plan.eval)
    began, folder = time.perf_counter(), plan.folder / f".rehearsal-{uuid.uuid4().hex}"
    run = plan.run.model_copy(update={"wandb": "disabled"})
    trial = dataclasses.replace(plan, run=run, folder=folder, eval=EvalSection())
    try:
        for step in (_SAVE_AT, _END_AT):
            checkpoint = run_training(launcher, dataclasses.replace(trial, stop_at=step))
        rows, size = read_metrics(folder), sum(file_sizes(checkpoint).values())
        exam = Exam(plan.eval.files, plan.eval.model_copy(update={"limit": _ROWS}), scan_tokens=0)
        scored = exam.sit(str(checkpoint), str(folder / "evals")).results if exam.files else {}
    finally:
        folder.delete()
    step_seconds = min(row["step_s"] for row in rows)  # the first of each start compiles
    return {
        "steps": len(rows),
        "workers": rows[-1]["workers"],
        "loss": round(rows[-1]["loss"], 4),
        **{key: round(value, 4) for key, value in rows[-1].items() if key.startswith("validation")},
        "largest_step_tokens": max(round(row["tokens_per_s"] * row["step_s"]) for row in rows),
        "tasks_scored": len(scored),
        "peak_memory_bytes": max(row["peak_memory_bytes"] for row in rows),
        "checkpoint_bytes": size,
        "tokens_per_s": round(max(row["tokens_per_s"] for row in rows)),
        "hours_at_that_speed": round(plan.train.steps * step_seconds / 3600, 3),
        "seconds": round(time.perf_counter() - began, 1),
    }
