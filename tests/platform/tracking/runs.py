"""Writes a run folder as the workers would, and tells the driver's link of each row."""

from tests.helpers import plan_for
from tokenmill.checkpoint.manifest import EVALS, CheckpointManifest, checkpoint_folder
from tokenmill.evaluation.results import TaskResult, save_result
from tokenmill.tracking.metrics import MetricsFile


def wandb_plan(run, shards, mode):
    return plan_for(run, shards, {"size": 1}, steps=8, sequence_length=16, wandb=mode)


def make_steps(plan, first, last, link=None):
    """The last has samples and a checkpoint."""
    file = MetricsFile(plan.folder, first - 1)
    for step in range(first, last + 1):
        row = {"step": step, "loss": 1 / step, "expert_load": [[0.5, 0.5]]}
        row |= {"samples": [f"text of {step}"]} if step == last else {}
        file.append(row)
        if link:
            link.log(row)
    file.upload()
    folder = checkpoint_folder(plan.folder, last)
    config = plan.resolved_config()
    CheckpointManifest(step=last, data="d", config=config, state={}, files={}).write(folder)
    return folder


def score(plan, checkpoint, accuracy):
    summary = {"rows": 9, "accuracy": accuracy, "intervals": {"accuracy": [0.1, 0.9]}}
    out = plan.folder / EVALS / checkpoint.name
    save_result(out, str(checkpoint), "identity", "quiz", TaskResult(summary, []))
