"""The starting model's log-probabilities of each pair, kept in the run folder for a resume."""

import time
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from tokenmill.artifacts import fingerprint
from tokenmill.training.execution import Execution
from tokenmill.training.plan import Plan
from tokenmill.training.ranks import Ranks

_SPLITS = ("train", "validation")
_SECONDS_BETWEEN_SAVES = 300


class References:
    """All ranks call each method together, and hold the same."""

    def __init__(self, plan: Plan, execution: Execution, ranks: Ranks) -> None:
        made_by = plan.init_fingerprint, repr(plan.model), plan.data.fingerprint, execution.bf16
        name = f"reference-{fingerprint(made_by, plan.train.sequence_length)[:16]}.safetensors"
        self._file, self._ranks, self._saved_at = plan.folder / name, ranks, time.monotonic()
        self.logprobs: dict[Any, list[float]] = ranks.gather(
            self._read() if ranks.rank == 0 else {}
        )[0]

    def add(self, own: dict[Any, list[float]], is_last: bool) -> None:
        for found in self._ranks.gather(own):
            self.logprobs |= found
        is_due = is_last or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        if is_due and self._ranks.rank == 0:
            keys = np.array([(_SPLITS.index(split), *sample) for split, sample in self.logprobs])
            values = np.array(list(self.logprobs.values()), np.float32)
            self._file.write(safetensors.numpy.save({"pairs": keys, "logprobs": values}))
            self._saved_at = time.monotonic()

    def _read(self) -> dict[Any, list[float]]:
        try:
            stored = safetensors.numpy.load(self._file.read())
        except (FileNotFoundError, SafetensorError):  # then they are computed again
            return {}
        keys = ((_SPLITS[split], (shard, row)) for split, shard, row in stored["pairs"].tolist())
        return dict(zip(keys, stored["logprobs"].tolist(), strict=True))
