"""A run's latest figures, for Prometheus. Ray serves them from the driver's node."""

from typing import Any

from ray.util.metrics import Gauge

from tokenmill.training.plan import Plan

# A row's key, and the gauge's name and meaning.
_FROM_ROWS = {
    "step": ("step", "The last step made"),
    "loss": ("loss", "Of the last step"),
    "validation_loss": ("validation_loss", "At the last validation"),
    "grad_norm": ("grad_norm", "Before clipping"),
    "learning_rate": ("learning_rate", "Of hidden matrices"),
    "tokens_per_s": ("tokens_per_second", "Over all workers"),
    "mfu": ("mfu", "The share of the devices' peak arithmetic in use"),
    "step_s": ("step_seconds", "Without validation and saving"),
    "data_wait_s": ("data_wait_seconds", "The part of a step spent waiting for data"),
    "peak_memory_bytes": ("peak_memory_bytes", "The highest of any worker"),
    "workers": ("workers", "That made the last step"),
    "max_expert_load": ("max_expert_load", "Of the busiest expert, where 1 is even"),
    "accuracy": ("accuracy", "The share of pairs that are ranked rightly"),
    "reward": ("reward", "The mean over the step's replies"),
    "kl": ("kl", "From the reference model"),
}
_OWN = {
    "last_step": ("last_step", "The step at which the run ends"),
    "skipped_in_a_row": ("skipped_in_a_row", "Steps, up to the last, that changed nothing"),
}


class TrainGauges:
    def __init__(self, plan: Plan, step: int) -> None:
        self._labels = {"run": str(plan.folder), "objective": plan.train.objective}
        self._gauges = {
            key: Gauge(f"tokenmill_train_{name}", meaning, tuple(self._labels))
            for key, (name, meaning) in (_FROM_ROWS | _OWN).items()
        }
        # From the start, so that a run whose workers never come counts as stalled.
        self._latest = {"step": step, "last_step": plan.last_step, "skipped_in_a_row": 0}

    def record(self, row: dict[str, Any]) -> None:
        skipped = self._latest["skipped_in_a_row"] + 1 if "skipped" in row else 0
        self._latest |= {key: row[key] for key in _FROM_ROWS.keys() & row.keys()}
        self._latest["skipped_in_a_row"] = skipped

    def publish(self) -> None:
        """Ray drops a gauge that is not set again. So a run that has ended goes."""
        for key, value in self._latest.items():
            self._gauges[key].set(value, self._labels)
