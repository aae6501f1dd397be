"""One launch of the workers on Ray Train: it shows their progress and tells them when to stop."""

import logging
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import ray
from ray.train import ControllerError
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

from tokenmill.errors import UserError
from tokenmill.tracking.wandb_link import WandbLink
from tokenmill.training.plan import Plan
from tokenmill.training.resume import check_resume
from tokenmill_jobs.console import progress_bar
from tokenmill_jobs.crew import Crew
from tokenmill_jobs.mailbox import new_mailbox
from tokenmill_jobs.signals import interrupt, on_stop_signals
from tokenmill_jobs.train_gauges import TrainGauges
from tokenmill_jobs.train_group import ray_trainer

log = logging.getLogger(__name__)
logging.getLogger("ray.train").setLevel(logging.ERROR)

# Ray reports free resources a moment late, so room must last this many looks to count.
_LOOKS_BEFORE_GROWING = 8


def _free_seats(crew: Crew) -> int:
    state = ray._private.state.state
    free, draining = state.available_resources_per_node(), state.get_draining_nodes()
    return crew.seats([resources for node, resources in free.items() if node not in draining])


class Attempt:
    """Its size is fixed. Ray's elastic groups would resize without a save, and on stale counts."""

    def __init__(self, plan: Plan, crew: Crew, step: int, wandb: WandbLink) -> None:
        self._plan, self._crew, self._first_step, self._wandb = plan, crew, step, wandb
        self._workers = min(max(_free_seats(crew), crew.least), crew.most)
        self._signal: int | None = None
        self._stepping = False
        self._looks_with_room = 0
        self._validation = ""
        self._gauges = TrainGauges(plan, step)

    def run(self, embedded: bool) -> BaseException | None:
        """Returns the failure, if a worker or its node had one."""
        device = "GPU" if self._crew.gpu else "CPU"
        log.info("Starting %d worker%s (%s)", self._workers, "s" * (self._workers > 1), device)
        if (idle := self._workers - self._plan.train.batch_size) > 0:
            log.warning("%d of them will have no row to learn from: raise train.batch_size", idle)
        mailbox = new_mailbox()
        with (
            ray_trainer(self._plan, self._crew, self._workers, mailbox, embedded) as trainer,
            progress_bar("Training", self._plan.last_step, self._first_step) as show,
            on_stop_signals(self._on_signal),
        ):
            fitting, done = _in_background(trainer.fit), False
            while not done:
                done = not wait([fitting], timeout=0.25).not_done
                stop = self._signal is not None or self._can_grow()
                for event in ray.get(mailbox.collect.remote(stop)):
                    self._handle(event, show)
                self._gauges.publish()
        ray.kill(mailbox)
        if self._signal is not None:
            log.info("Stopped. The same command resumes from step %d", check_resume(self._plan))
            raise KeyboardInterrupt
        failure = fitting.exception()
        cause = failure.controller_failure if isinstance(failure, ControllerError) else None
        # No node can join an embedded Ray, so there this counts as a failure.
        if isinstance(cause, WorkerGroupStartupTimeoutError) and not embedded:
            log.warning("Waiting for room for %d workers in the cluster", self._workers)
            return None
        return failure

    def _can_grow(self) -> bool:
        if self._looks_with_room < _LOOKS_BEFORE_GROWING:
            wanted = self._stepping and self._workers < self._crew.most
            has_room = wanted and _free_seats(self._crew) > 0
            self._looks_with_room = self._looks_with_room + 1 if has_room else 0
        return self._looks_with_room == _LOOKS_BEFORE_GROWING

    def _on_signal(self, number: int, frame: object) -> None:
        # Only a second Ctrl-C insists: schedulers often send SIGTERM twice.
        if not self._stepping or (self._signal is not None and number == signal.SIGINT):
            interrupt(number)
        if self._signal is None:
            log.info("Saving a checkpoint. Press Ctrl-C again to stop without it")
        self._signal = number

    def _handle(self, event: dict[str, Any], show: Callable[[int, str], None]) -> None:
        if "error" in event:
            self._gauges.publish()  # the rows that led to it
            raise UserError(event["error"])
        if "log" in event:
            log.log(event["log"][0], "%s", event["log"][1])
            return
        row = event["row"]
        self._wandb.log(row)
        self._gauges.record(row)
        self._stepping = True
        if "skipped" in row:
            log.warning("Skipped step %d: %s", row["step"], row["skipped"])
        shown = "reward" if "reward" in row else "loss"
        if f"validation_{shown}" in row:
            self._validation = f", validation {row[f'validation_{shown}']:.3f}"
        note = f"{shown} {row[shown]:.3f}{self._validation}, {row['tokens_per_s']:,.0f} tokens/s"
        show(row["step"], note)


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
