"""The workers' record of a run. wandb and Prometheus get theirs from the driver."""

from typing import Any, Self

from tokenmill.checkpoint.manifest import RunManifest
from tokenmill.tracking.metrics import MetricsFile
from tokenmill.training.plan import Plan


class Tracker:
    """Only the `active` one, on the first rank, does anything."""

    def __init__(self, plan: Plan, resumed_step: int, active: bool) -> None:
        if active:
            RunManifest().write(plan.folder)
        self._file = MetricsFile(plan.folder, resumed_step) if active else None

    def log(self, row: dict[str, Any]) -> None:
        if self._file:
            self._file.append(row)

    def upload(self) -> None:
        if self._file:
            self._file.upload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.upload()
