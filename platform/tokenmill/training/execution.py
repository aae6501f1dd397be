"""How a plan runs on the hardware at hand. None of this changes what it computes."""

import logging
import os
import shutil
from dataclasses import dataclass

from tokenmill.training.plan import Plan

log = logging.getLogger(__name__)

# The work of one worker above which compiling is repaid: minutes of it, on either device.
_FLOPS_WORTH_COMPILING = {False: 2e13, True: 1e17}


@dataclass(frozen=True)
class Execution:
    gpu: bool
    bf16: bool
    zero_stage: int
    micro_batch: int
    compile: bool


def flops_per_token(plan: Plan) -> int:
    """Forward and backward, with attention counted in full, as MFU figures do."""
    model = plan.model
    attention = 12 * model.layers * model.heads * model.head_dim * plan.train.sequence_length
    return 6 * model.active_matmul_parameters + attention


def choose_execution(plan: Plan, gpu: bool, workers: int) -> Execution:
    train = plan.train
    bf16 = gpu if train.precision == "auto" else train.precision == "bf16"
    micro_tokens = (1 << 24) // plan.model.width if gpu else 2048
    # Judged on the whole run, so that a resumed one rounds exactly as before.
    flops = flops_per_token(plan) * train.steps * train.batch_size * train.sequence_length
    repaid = flops / workers > _FLOPS_WORTH_COMPILING[gpu]
    return Execution(
        gpu,
        bf16,
        _safe_stage(plan, bf16),
        train.micro_batch or max(micro_tokens // train.sequence_length, 1),
        repaid and has_compiler() if train.compile == "auto" else train.compile,
    )


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def _safe_stage(plan: Plan, bf16: bool) -> int:
    """Every stage computes the same step, so moving up one changes only memory and traffic."""
    train = plan.train
    least, reason = 0, ""
    if bf16 and (train.expert_parallel > 1 or train.offload_optimizer):
        least, reason = 2, "these gradients would be summed in bf16"
    elif bf16:
        least, reason = 1, "bf16 would have no fp32 master weights"
    elif train.expert_parallel > 1:
        least, reason = 1, "the gradient norm would miss other workers' experts"
    elif train.offload_optimizer:
        least, reason = 1, "the optimizer cannot be offloaded"
    if train.zero_stage < least:
        log.warning("Using ZeRO stage %d: at stage %d, %s", least, train.zero_stage, reason)
    return max(train.zero_stage, least)
