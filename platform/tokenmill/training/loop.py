"""The one training loop. It runs on every rank of a process group that already exists."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal

import torch

from tokenmill.checkpoint.save import Checkpointer
from tokenmill.process import keep_freed_memory
from tokenmill.tracking.tracker import Tracker
from tokenmill.training.execution import Execution
from tokenmill.training.plan import Plan
from tokenmill.training.ranks import Ranks
from tokenmill.training.trainer import Trainer
from tokenmill.training.usage import UsageMeter

Order = Literal["save", "stop"]  # to stop is to save first
# Sees each step's metrics on every rank. What any one rank is told, all of them do.
Supervisor = Callable[[dict[str, Any]], Order | None]


def train(plan: Plan, execution: Execution, supervise: Supervisor = lambda row: None) -> None:
    ranks, settings = Ranks.current(execution.gpu), plan.train
    keep_freed_memory()
    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(contextlib.closing(Trainer(plan, execution, ranks)))
        meter = UsageMeter(plan, execution, ranks)
        tracker = stack.enter_context(Tracker(plan, trainer.steps, active=ranks.rank == 0))
        checkpointer = Checkpointer(plan, execution, ranks, trainer.tokenizer, tracker.upload)
        stack.callback(checkpointer.wait)

        stop = trainer.steps >= plan.last_step
        while not stop:
            row = trainer.step()
            step, last = trainer.steps, trainer.steps == plan.last_step
            due = last or step % settings.checkpoint_every == 0
            row |= meter.read(row["tokens_per_s"])
            if last or step % settings.validate_every == 0:
                row |= trainer.validate()
            if due:
                row["samples"] = trainer.sample()
            tracker.log(row)
            order = supervise(row)
            trainer.guard.check(step, row.get("skipped"))

            if last or checkpointer.failed:
                order = "stop"
            votes = ranks.sum({wish: torch.tensor(order == wish) for wish in ("save", "stop")})
            stop = bool(votes["stop"])
            if due or stop or votes["save"]:
                checkpointer.save(step, trainer.model.state(), trainer.counters())
