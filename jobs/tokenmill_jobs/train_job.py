"""Runs a training plan on Ray Train: shows progress, restarts after failures, saves on a signal."""

import contextlib
import fcntl
import logging
import math
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from tokenmill.errors import JobFailed, UserError
from tokenmill.storage import Location
from tokenmill.training.plan import Plan, check_resume
from tokenmill_jobs.console import progress_bar
from tokenmill_jobs.crew import Crew, choose_crew
from tokenmill_jobs.launcher import Interrupted, Launcher, interrupt, on_stop_signals

log = logging.getLogger(__name__)

_ATTEMPTS_WITHOUT_PROGRESS = 3


def run_training(launcher: Launcher, plan: Plan) -> Location:
    """Returns the last checkpoint. A finished run is left as it is."""
    with _exclusive(plan.folder):
        step, attempts, crew = check_resume(plan), 0, None
        if step:
            log.info("%s is at step %d of %d", plan.folder, step, plan.train.steps)
        while step < plan.train.steps:
            launcher.start()
            # Once: with its GPU nodes lost, a run must wait for others, not move to the CPU.
            crew = crew or choose_crew(plan.train, _live_nodes(), can_grow=not launcher.embedded)
            failure = _Attempt(plan, crew, step).run(launcher.embedded)
            reached = check_resume(plan)
            attempts, step = 1 if reached > step else attempts + 1, reached
            if failure and attempts >= _ATTEMPTS_WITHOUT_PROGRESS:
                raise JobFailed(f"training failed {attempts} times after step {step}:\n{failure}")
            if failure:
                log.warning(
                    "A worker failed. Resuming from step %d (attempt %d)", step, attempts + 1
                )
    point = plan.resume_point()
    assert point is not None
    return point[0]


@contextlib.contextmanager
def _exclusive(folder: Location) -> Iterator[None]:
    """Two trainers in one folder would delete each other's checkpoints."""
    if not folder.is_local:
        yield
        return
    Path(folder.path).mkdir(parents=True, exist_ok=True)
    with Path(folder.path, ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another process is training in {folder}: stop it first") from None
        yield


class _Attempt:
    def __init__(self, plan: Plan, crew: Crew, step: int) -> None:
        self._plan, self._crew, self._first_step = plan, crew, step
        self._workers, self._fewest_seats = 0, crew.seats(_live_nodes())
        self._signal: int | None = None
        self._validation = ""

    def run(self, embedded: bool) -> BaseException | None:
        """Returns the failure, if a worker or its node had one."""
        if self._fewest_seats < self._crew.least:
            log.warning("Waiting for room for %d workers in the cluster", self._crew.least)
        with progress_bar("Training", self._plan.train.steps, self._first_step) as show:
            import ray

            from tokenmill_jobs.train_worker import new_mailbox

            mailbox = new_mailbox()
            # Ray Train checks that every worker can write here. It stores none of our state.
            scratch = self._plan.folder / ".ray"
            fitting = _in_background(
                _trainer(self._plan, self._crew, mailbox, scratch, embedded).fit
            )
            with on_stop_signals(self._on_signal):
                done = False
                while not done:
                    done = not wait([fitting], timeout=0.25).not_done
                    stop = self._signal is not None or self._can_grow()
                    for event in ray.get(mailbox.collect.remote(stop)):
                        self._handle(event, show)
        scratch.delete()
        if self._signal is not None:
            log.info("Stopped. The same command resumes from step %d", check_resume(self._plan))
            raise Interrupted(self._signal)
        return fitting.exception()

    def _can_grow(self) -> bool:
        if not 0 < self._workers < self._crew.most:
            return False
        seats = self._crew.seats(_live_nodes())
        self._fewest_seats = min(self._fewest_seats, seats)
        return seats > max(self._fewest_seats, self._workers)

    def _on_signal(self, number: int, frame: object) -> None:
        # Only a second Ctrl-C insists: schedulers often send SIGTERM twice.
        if not self._workers or (self._signal is not None and number == signal.SIGINT):
            interrupt(number)
        if self._signal is None:
            log.info("Saving a checkpoint. Press Ctrl-C again to stop without it")
        self._signal = number

    def _handle(self, event: dict[str, Any], show: Callable[[int, str], None]) -> None:
        if "error" in event:
            raise UserError(event["error"])
        if "warning" in event:
            log.warning("%s", event["warning"])
            return
        row = event["row"]
        if row["workers"] != self._workers:
            self._workers = row["workers"]
            device = "GPU" if self._crew.gpu else "CPU"
            log.info(
                "Running on %d worker%s (%s)", self._workers, "s" * (self._workers > 1), device
            )
        if "skipped" in row:
            log.warning("Skipped step %d: %s", row["step"], row["skipped"])
        if "validation_loss" in row:
            self._validation = f", validation {row['validation_loss']:.3f}"
        note = f"loss {row['loss']:.3f}{self._validation}, {row['tokens_per_s']:,.0f} tokens/s"
        show(row["step"], note)


def _live_nodes() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _in_background(work: Callable[[], object]) -> Future[object]:
    """Off the main thread, Ray Train leaves signals to us. A daemon, so that we can always exit."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def _trainer(plan: Plan, crew: Crew, mailbox: Any, scratch: Location, embedded: bool) -> Any:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from tokenmill_jobs.train_worker import FileRendezvous, run_worker

    logging.getLogger("ray.train").setLevel(logging.ERROR)
    return TorchTrainer(
        run_worker,
        train_loop_config={"plan": plan, "mailbox": mailbox, "gpu": crew.gpu},
        torch_config=FileRendezvous() if embedded else None,
        scaling_config=ScalingConfig(
            num_workers=crew.least if crew.least == crew.most else (crew.least, crew.most),
            use_gpu=crew.gpu,
            resources_per_worker=crew.resources,
            # Ray would grow the group without a save. We stop and start it instead.
            elastic_resize_monitor_interval_s=math.inf,
        ),
        run_config=RunConfig(
            name=uuid.uuid4().hex, storage_path=scratch.path, storage_filesystem=scratch.filesystem
        ),
    )
