"""Trains a ladder of models smaller than a config's, and predicts that one's loss."""

import dataclasses
import logging
from typing import Any

from tokenmill.errors import UserError
from tokenmill.planning.scaling import Rung, draw_law, fit_law
from tokenmill.tracking.metrics import read_metrics
from tokenmill.training.config import Config, EvalSection, ModelSection
from tokenmill.training.plan import Plan, plan_run
from tokenmill_jobs.launcher import Launcher
from tokenmill_jobs.train_job import run_training

log = logging.getLogger(__name__)

# The dial sets these for each rung.
_OF_ONE_SIZE = {"size", "layers", "width", "heads", "kv_heads", "head_dim", "mlp_width"}
_SHORTER, _LEAST_STEPS = (4, 2, 1), 25


def run_sweep(
    launcher: Launcher, config: Config, ladder: str | None, most_tokens: int | None
) -> dict[str, Any]:
    """Its runs stay under RUN/sweep, so the same command resumes."""
    target = plan_run(config)
    if target.init:
        raise UserError("a sweep trains from scratch: remove model.init")
    if not any(one.manifest.split("validation") for one in target.shards.sets):
        raise UserError("a sweep needs shards with a validation split")
    plans, rungs = _ladder(config, target, _sizes(ladder, target), most_tokens), []
    for number, plan in enumerate(plans, start=1):
        log.info("Run %d of %d: %s", number, len(plans), plan.folder.name)
        run_training(launcher, plan)
        last = read_metrics(plan.folder)[-1]
        rungs.append(Rung(plan.model.active_parameters, plan.train.tokens, last["validation_loss"]))
    if (epochs := last["epoch"] * target.train.tokens / plan.train.tokens) > 2:
        log.warning("The run repeats its data %.1f times, so expect a higher loss", epochs)
    law, sizes = fit_law(rungs), (target.model.active_parameters, target.train.tokens)
    predicted, plot = Rung(*sizes, law.loss(*sizes)), target.folder / "sweep" / "scaling.png"
    draw_law(law, rungs, predicted, plot)
    misses = (abs(law.loss(rung.parameters, rung.tokens) / rung.loss - 1) for rung in rungs)
    return {
        "predicted_loss": round(predicted.loss, 4),
        "law": {name: float(f"{value:.5g}") for name, value in dataclasses.asdict(law).items()},
        "worst_miss_on_the_ladder": round(max(misses), 4),
        "plot": str(plot),
        "runs": [rung._asdict() for rung in rungs],
    }


def _sizes(ladder: str | None, target: Plan) -> list[int]:
    if ladder is None and target.model.width <= 3 * 64:
        raise UserError("a model this small has no ladder below it: train it, or give --ladder")
    if ladder is None:
        top = max(target.model.width // 64 // 3, 3)
        return sorted({max(top // 3, 1), max(2 * top // 3, 2), top})
    words = ladder.replace(",", " ").split()
    sizes = sorted({int(word) for word in words if word.isdecimal() and 0 < int(word) <= 256})
    if len(sizes) < max(len(words), 3):
        raise UserError(
            f"--ladder {ladder}: give three or more values of model.size, such as 2,4,6"
        )
    return sizes


def _ladder(config: Config, target: Plan, sizes: list[int], most_tokens: int | None) -> list[Plan]:
    """Rows are as long as the target's, or their losses could not be compared."""
    shape = config.model.model_dump(exclude_unset=True, exclude=_OF_ONE_SIZE)
    length = target.train.sequence_length

    def rung(size: int, name: str = "", **train: int) -> Plan:
        train |= {"sequence_length": length}
        changes = {
            "run": config.run.model_copy(update={"dir": str(target.folder / "sweep" / name)}),
            "model": ModelSection(size=size, **shape),
            "train": config.train.model_copy(update=train),
            "eval": EvalSection(),
        }
        return plan_run(config.model_copy(update=changes))

    largest = rung(sizes[-1])
    batch = largest.train.batch_size
    tokens = most_tokens or min(target.train.tokens // 2, 20 * largest.model.active_parameters)
    if (steps := tokens // (batch * length)) < _LEAST_STEPS * _SHORTER[0]:
        least = _LEAST_STEPS * _SHORTER[0] * batch * length
        raise UserError(f"such short runs predict nothing: give --ladder-tokens {least} or more")
    return [
        rung(size, f"size-{size}-steps-{steps // part}", steps=steps // part, batch_size=batch)
        for size in sizes
        for part in _SHORTER
    ]
