"""Scores each checkpoint of a run in another process, whose failure cannot touch the run."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from tokenmill.checkpoint.manifest import EVALS, CheckpointManifest, complete_checkpoints
from tokenmill.engine.options import EngineOptions
from tokenmill.errors import JobFailed, UserError
from tokenmill.evaluation.results import EvaluationManifest
from tokenmill.machine import available_memory
from tokenmill.storage import Location
from tokenmill.training.config import EvalSection
from tokenmill.training.plan import Plan
from tokenmill_jobs.eval_job import Exam

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS, _SPARE_BYTES = 2, 4e9


def check_evaluations(section: EvalSection) -> dict[str, str]:
    """Before the run, so that a bad file costs no time. Returns each task's fingerprint."""
    return Exam(section.files, section).fingerprints


@contextlib.contextmanager
def evaluating_checkpoints(plan: Plan) -> Iterator[None]:
    """If the run ends well, leaving waits until the checkpoints that are kept have been scored."""
    if not plan.eval.files:
        yield
        return
    watcher = _Watcher(plan)
    watcher.start()
    try:
        yield
        watcher.run_ended.set()
        while watcher.is_alive():
            watcher.join(0.5)
    finally:
        watcher.abandon()


class _Watcher(threading.Thread):
    def __init__(self, plan: Plan) -> None:
        super().__init__(daemon=True)
        self._plan, self._tasks = plan, check_evaluations(plan.eval)
        self._tried: set[Location] = set()
        self._child: subprocess.Popen[str] | None = None
        self.run_ended, self._abandoned = threading.Event(), False

    def run(self) -> None:
        while not self._abandoned:
            ended, folder = self.run_ended.is_set(), None
            try:
                # The newest first, so that slow tasks still keep up with the run.
                found = (
                    f
                    for f, own in complete_checkpoints(self._plan.folder)
                    if ended or _has_room(own)
                )
                if folder := next((folder for folder in found if folder not in self._tried), None):
                    self._tried.add(folder)
                    self._evaluate(folder, beside_training=not ended)
                    continue
            except (OSError, UserError, JobFailed) as error:
                if not self._abandoned:
                    log.warning("The run is unharmed, but an evaluation failed: %s", error)
                if folder:
                    continue
            if ended:
                return
            self.run_ended.wait(_SECONDS_BETWEEN_LOOKS)

    def abandon(self) -> None:
        self._abandoned = True
        if self._child:
            self._child.kill()
            self._child.wait()

    def _evaluate(self, checkpoint: Location, beside_training: bool) -> None:
        out = self._plan.folder / EVALS / checkpoint.name
        saved = EvaluationManifest.find(out)
        done = {name: task["fingerprint"] for name, task in saved.tasks.items()} if saved else {}
        if not self._tasks.items() <= done.items():
            order = [str(checkpoint), str(out), self._plan.eval.model_dump(), beside_training]
            self._child = child = subprocess.Popen(
                [sys.executable, "-m", __name__, json.dumps(order)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
            )
            if (said := self._wait_for(child, beside_training)) is None:
                self._tried.remove(checkpoint)
                return
            if child.returncode:
                reason = said.rpartition("\n")[2] if child.returncode > 0 else "it was killed"
                raise JobFailed(f"{checkpoint.name}: {reason}")
            saved = EvaluationManifest.find(out)
        for name, task in saved.tasks.items() if saved else ():
            for metric in list(task["intervals"])[:1]:
                log.info("%s on %s: %s %.4f", checkpoint.name, name, metric, task[metric])

    def _wait_for(self, child: subprocess.Popen[str], is_held_back: bool) -> str | None:
        """What it said. None if it was ended, to start again with the whole machine."""
        while not (is_held_back and self.run_ended.is_set()):
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.communicate(timeout=0.5)[1].strip()
        child.kill()
        child.communicate()
        return None


def _has_room(checkpoint: CheckpointManifest) -> bool:
    """Short of memory, Ray would kill a worker. So then it waits for the end of the run."""
    weights = sum(size for name, size in checkpoint.files.items() if name.startswith("model"))
    return available_memory() > 3 * weights + _SPARE_BYTES


def _main(checkpoint: str, out: str, settings: dict[str, object], beside_training: bool) -> None:
    section, engine = EvalSection.model_validate(settings), EngineOptions()
    if beside_training:  # it leaves the GPUs alone, and is the first to yield a core or memory
        os.nice(19)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        engine = EngineOptions(device="cpu", threads=1)
    Exam(section.files, section, engine).sit(checkpoint, out, replace=True)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
