"""The wandb adapter. It works on its own thread, so a broken wandb holds up no step."""

import logging
import os
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tokenmill.artifacts import fingerprint
from tokenmill.training.plan import Plan

log = logging.getLogger(__name__)


class WandbRun:
    def __init__(self, plan: Plan) -> None:
        self._thread = ThreadPoolExecutor(1, "wandb")
        self._run: Future[Any] = self._thread.submit(_start, plan)

    def log(self, row: dict[str, Any]) -> None:
        numbers = {key: value for key, value in row.items() if isinstance(value, int | float)}
        self._thread.submit(lambda: self._run.result().log(numbers))

    def finish(self) -> None:
        if error := self._thread.submit(lambda: self._run.result().finish()).exception():
            log.warning("wandb did not record this run: %s", error)
        self._thread.shutdown()


def _start(plan: Plan) -> Any:
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    run = wandb.init(
        mode=plan.run.wandb,
        project=plan.run.wandb_project,
        name=plan.folder.name,
        id=fingerprint(str(plan.folder), plan.data.fingerprint)[:16],
        resume="allow",
        dir=plan.folder.path if plan.folder.is_local else tempfile.gettempdir(),
        config=plan.resolved_config(),
        settings=wandb.Settings(silent=True, console="off", disable_git=True),
    )
    # wandb's own step may only grow, and a resumed run repeats some of ours.
    run.define_metric("*", step_metric="step")
    return run
