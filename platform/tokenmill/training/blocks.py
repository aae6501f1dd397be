"""Compiles blocks, and recomputes them in the backward pass. ZeRO's hooks stay outside both."""

from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from tokenmill.model.decoder import Decoder
from tokenmill.training.config import TrainSection
from tokenmill.training.execution import Execution


def prepare_blocks(decoder: Decoder, train: TrainSection, execution: Execution) -> None:
    kernels: Any = decoder.kernels
    if execution.compile and not (execution.gpu and execution.bf16 and train.expert_parallel == 1):
        # Grouped matmul compiles only in bf16, and an exchange has sizes that vary.
        kernels.run_experts = torch.compiler.disable(kernels.run_experts)
    for block in decoder.blocks:
        if execution.compile:
            block.forward = torch.compile(block.forward, dynamic=train.objective != "pretrain")
        if train.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
