"""How a plan runs on the hardware at hand. None of this changes what it computes."""

import logging
import os
import shutil
from dataclasses import dataclass

from tokenmill.model.config import ModelConfig
from tokenmill.training.config import TrainSection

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


def bucket_elements(parameters: int) -> int:
    """Of a collective: enough to hide latency, and too few to undo the saving of memory."""
    return min(parameters, max(parameters // 32, 6_000_000), 50_000_000)


def logit_rows(vocab_size: int, gpu: bool) -> int:
    """How many tokens' logits exist at once. On a CPU, what stays in cache."""
    return max((1 << 28 if gpu else 1 << 21) // vocab_size, 512)


def masks_whole_rows(length: int, gpu: bool) -> bool:
    """Without FlexAttention. A CPU takes long rows a document at a time instead."""
    return gpu or length <= 512


def choose_execution(model: ModelConfig, train: TrainSection, gpu: bool, workers: int) -> Execution:
    bf16 = gpu if train.precision == "auto" else train.precision == "bf16"
    micro_tokens = (1 << 24) // model.width if gpu else 2048
    # Judged on the whole run, so that a resumed one rounds exactly as before.
    flops = model.flops_per_token(train.sequence_length) * train.tokens
    repaid = flops / workers > _FLOPS_WORTH_COMPILING[gpu]
    repaid &= train.objective == "pretrain"  # in tuning, each batch has another shape
    if workers == 1 and not (bf16 or train.offload_optimizer):  # ZeRO would only add copies
        train = train.with_defaults(zero_stage=0)
    stage, reason = safe_stage(train, bf16)
    if stage > train.zero_stage:
        log.warning("Using ZeRO stage %d: at stage %d, %s", stage, train.zero_stage, reason)
    return Execution(
        gpu,
        bf16,
        stage,
        train.micro_batch or max(micro_tokens // train.sequence_length, 1),
        repaid and has_compiler() if train.compile == "auto" else train.compile,
    )


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def safe_stage(train: TrainSection, bf16: bool) -> tuple[int, str]:
    """Every stage computes the same step, so moving up one changes only memory and traffic."""
    least, reason = 0, ""
    if bf16 and (train.expert_parallel > 1 or train.offload_optimizer):
        least, reason = 2, "these gradients would be summed in bf16"
    elif bf16:
        least, reason = 1, "bf16 would have no fp32 master weights"
    elif train.expert_parallel > 1:
        least, reason = 1, "the gradient norm would miss other workers' experts"
    elif train.offload_optimizer:
        least, reason = 1, "the optimizer cannot be offloaded"
    return max(train.zero_stage, least), reason
