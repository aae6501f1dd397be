"""Decides whether a plan may go on from what its run folder holds."""

import logging

from tokenmill.artifacts import MANIFEST, fingerprint
from tokenmill.checkpoint.manifest import CHECKPOINTS, RunManifest
from tokenmill.errors import UserError
from tokenmill.tracking.metrics import METRICS
from tokenmill.training.plan import Plan

log = logging.getLogger(__name__)

# Saved state would mean something else if one of these changed.
_FIXED_FOR_A_RUN = {"objective", "seed", "sequence_length", "optimizer"}
# These shape the result, so a finished run does not stand for other values of them.
_SHAPE_THE_RESULT = {
    *("steps", "batch_size", "learning_rate", "embedding_rate", "head_rate", "weight_decay"),
    *("clip_norm", "schedule", "warmup_steps", "decay_share", "final_rate_share"),
    *("balance_loss", "router_z_loss", "beta", "reward_fingerprint", "reply_tokens", "group_size"),
    *("kl_weight", "passes", "clip_range", "gae_lambda", "value_weight"),
}


def result_fingerprint(plan: Plan) -> str:
    """Of all that decides the weights that it ends with."""
    config = plan.resolved_config()
    train = {key: config["train"].get(key) for key in _FIXED_FOR_A_RUN | _SHAPE_THE_RESULT}
    model = config["model"] | {"init": None}
    return fingerprint(plan.data.fingerprint, model, train)


def check_resume(plan: Plan) -> int:
    """The step that the run folder has reached. Refuses to mix two different runs in it."""
    point = plan.resume_point()
    if RunManifest.find(plan.folder) is None:
        # Checkpoints that were copied here alone are still ours.
        for name in (MANIFEST,) if point else (MANIFEST, METRICS, CHECKPOINTS):
            if (plan.folder / name).exists():
                raise UserError(f"{plan.folder / name} is not a run's: choose another run.dir")
    if point is None:
        return 0
    saved, now = point[1], plan.resolved_config()
    # Earlier checkpoints have no LoRA, and only the first half of a fingerprint.
    model = saved.config["model"] = {"lora": None} | saved.config["model"]
    if (plan.init_fingerprint or "")[:32] == model.get("init_fingerprint"):
        model["init_fingerprint"] = plan.init_fingerprint

    def differences(section: str, keys: set[str]) -> list[str]:
        before, after = saved.config[section], now[section]
        return [
            f"{section}.{key} was {before[key]} and is now {after.get(key)}"
            for key in sorted(keys & before.keys())
            if before[key] != after.get(key)
        ]

    conflicts = differences("model", now["model"].keys() - {"init"})
    conflicts += differences("train", _FIXED_FOR_A_RUN)
    if saved.data != plan.data.fingerprint:
        conflicts.append(
            f"the data in {plan.data} is not what it was trained on"
            + ", or not in those shares" * ("mix" in now["data"])
        )
    changes = differences("train", _SHAPE_THE_RESULT)
    if saved.step >= plan.train.steps:
        conflicts += changes
    if conflicts:
        raise UserError(
            f"{plan.folder} holds another run, at step {saved.step}: {'; '.join(conflicts)}. "
            "Restore these, or choose a new run.dir"
        )
    for change in changes:
        log.warning("Resuming with a change: %s", change)
    return saved.step
