"""Sees a training plan through to its last step, however often the workers must start again."""

import contextlib
import fcntl
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from tokenmill.data.loader import Loader
from tokenmill.errors import JobFailed, UserError
from tokenmill.storage import Location
from tokenmill.tracking.wandb_link import WandbLink, wandb_link
from tokenmill.training.plan import Plan
from tokenmill.training.resume import check_resume
from tokenmill_jobs.checkpoint_evals import evaluating_checkpoints
from tokenmill_jobs.crew import choose_crew, live_nodes, possible_nodes
from tokenmill_jobs.launcher import Launcher

log = logging.getLogger(__name__)

_FAILURES_WITHOUT_PROGRESS = 3
_MANY_EPOCHS = 4
_SETTLE_SECONDS = 2  # for Ray to count the resources that the last workers held


def run_training(launcher: Launcher, plan: Plan) -> Location:
    """Returns the last checkpoint. A finished run is left as it is."""
    with _exclusive(plan.folder), contextlib.ExitStack() as stack:
        if step := check_resume(plan):
            log.info("%s is at step %d of %d", plan.folder, step, plan.train.steps)
        wandb = stack.enter_context(wandb_link(plan))  # first, so that the last scores reach it
        stack.enter_context(evaluating_checkpoints(plan))
        if step < plan.last_step:
            _announce_epochs(plan)
            _train_from(step, plan, launcher, wandb)
    point = plan.resume_point()
    assert point is not None
    return point[0]


def _announce_epochs(plan: Plan) -> None:
    shares, is_text = plan.data.as_config().get("mix"), plan.train.objective == "pretrain"
    if not (shares or is_text):
        return
    loader = Loader(plan.shards, "train", plan.train.sequence_length, whole=not is_text)
    epochs = loader.epochs(plan.train.steps * plan.train.batch_size)
    if shares:
        for (folder, share), passes in zip(shares.items(), epochs, strict=True):
            log.info("%s: %.3g%% of the rows, %.3g epochs", folder, 100 * share, passes)
    elif epochs[0] > _MANY_EPOCHS:
        log.warning(
            "The run goes through its text %.0f times, and may learn it by heart: add text, or "
            "lower train.steps",
            epochs[0],
        )


def _train_from(step: int, plan: Plan, launcher: Launcher, wandb: WandbLink) -> None:
    launcher.start()
    from ray.autoscaler.sdk import request_resources

    from tokenmill_jobs.train_attempt import Attempt

    embedded = launcher.embedded
    # Once: with its GPU nodes lost, a run must wait for others, not move to the CPU.
    possible = () if embedded else possible_nodes()
    crew, failures = choose_crew(plan.train, live_nodes(), not embedded, possible), 0
    with contextlib.ExitStack() as stack:
        if crew.least < crew.most:  # an autoscaler should work towards the largest size
            request_resources(bundles=[crew.resources] * crew.most)
            stack.callback(request_resources, bundles=[])
        while step < plan.last_step:
            failure = Attempt(plan, crew, step, wandb).run(embedded)
            reached = check_resume(plan)
            failures, step = (0 if reached > step else failures) + (failure is not None), reached
            if failures == _FAILURES_WITHOUT_PROGRESS:
                raise JobFailed(f"training failed {failures} times after step {step}:\n{failure}")
            if failure:
                log.warning("A worker failed. Resuming from step %d (retry %d)", step, failures)
            if step < plan.last_step:
                time.sleep(_SETTLE_SECONDS)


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
