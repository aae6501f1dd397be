"""How well a run uses its hardware."""

import functools
import resource
import sys
import time

import torch

from tokenmill.kernels.onednn import matmul
from tokenmill.planning.gpus import gpu_reported_as
from tokenmill.training.execution import Execution
from tokenmill.training.plan import Plan
from tokenmill.training.ranks import Ranks


@functools.cache
def matmul_peak(device: torch.device, bf16: bool) -> float:
    """FLOP/s: a known GPU's rating, or else the best of a few large products."""
    gpu = device.type == "cuda"
    if gpu and bf16 and (known := gpu_reported_as(torch.cuda.get_device_name(device))):
        return known.flops
    size = 8192 if gpu else 1024
    matrix = torch.ones(size, size, device=device, dtype=torch.bfloat16 if bf16 else torch.float32)
    seconds = []
    for _ in range(20):
        began = time.perf_counter()
        matmul(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class UsageMeter:
    def __init__(self, plan: Plan, execution: Execution, ranks: Ranks) -> None:
        self._plan, self._execution, self._ranks = plan, execution, ranks

    @functools.cached_property
    def _peak_tokens_per_s(self) -> float:
        """After the first step. Until then other processes are starting, and would halve it."""
        ranks, plan = self._ranks, self._plan
        peak = sum(ranks.gather(matmul_peak(ranks.device, self._execution.bf16)))
        return peak / plan.model.flops_per_token(plan.train.sequence_length)

    def read(self, tokens_per_s: float) -> dict[str, float]:
        peaks = torch.zeros(self._ranks.world, dtype=torch.float64)
        peaks[self._ranks.rank] = peak_memory(self._ranks.device)
        return {
            "mfu": tokens_per_s / self._peak_tokens_per_s,
            "peak_memory_bytes": int(self._ranks.sum({"peaks": peaks})["peaks"].max()),
        }
