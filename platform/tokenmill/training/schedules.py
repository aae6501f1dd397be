"""Learning-rate schedules."""

import math

from tokenmill.training.config import TrainSection


def rate_share(train: TrainSection, step: int) -> float:
    """The share of the peak rate at `step`, which counts from 1. No step has a rate of zero."""
    warmup = min(step / train.warmup_steps, 1) if train.warmup_steps else 1
    left = train.steps - step + 1
    if train.schedule == "cosine":
        decay = math.sin(math.pi / 2 * min(left / max(train.steps - train.warmup_steps, 1), 1)) ** 2
    else:
        decay = min(left / max(train.decay_share * train.steps, 1), 1)
    return warmup * (train.final_rate_share + (1 - train.final_rate_share) * decay)
