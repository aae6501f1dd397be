"""Decides which steps to skip, and when a run is past saving."""

import math
from dataclasses import dataclass

from tokenmill.errors import UserError
from tokenmill.training.config import TrainSection

_SETTLING_UPDATES = 20  # norms swing while the zeroed projections come to life
_MEMORY = 0.95


@dataclass
class SpikeGuard:
    train: TrainSection
    usual_norm: float = 0.0
    skipped_in_a_row: int = 0

    def objection(self, loss: float, norm: float, updates: int) -> str | None:
        if not (math.isfinite(loss) and math.isfinite(norm)):
            return f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite"
        if updates >= _SETTLING_UPDATES and norm > self.train.spike_factor * self.usual_norm > 0:
            return f"the gradient norm {norm:.3g} is far above its usual {self.usual_norm:.3g}"
        return None

    def record(self, norm: float, objection: str | None) -> None:
        if objection is None or (math.isfinite(norm) and self.usual_norm):
            # A spike counts up to the limit. So a rise that lasts is soon let through: skipping
            # leaves the weights as they are, and could never end it.
            counted = min(norm, self.train.spike_factor * self.usual_norm) if objection else norm
            self.usual_norm = _MEMORY * (self.usual_norm or norm) + (1 - _MEMORY) * counted
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if objection else 0

    def check(self, step: int, objection: str | None) -> None:
        if self.skipped_in_a_row >= self.train.max_skipped_steps:
            raise UserError(
                f"training stopped at step {step} after {self.skipped_in_a_row} skipped steps in a "
                f"row: {objection}. Lower train.learning_rate or check the data; the same command "
                "resumes from the last checkpoint"
            )
