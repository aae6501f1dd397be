"""The peak memory of one training worker, part by part."""

import math
from typing import NamedTuple

from tokenmill.model.config import ModelConfig
from tokenmill.training.config import TrainSection
from tokenmill.training.execution import Execution, bucket_elements, logit_rows

_RUNTIME = {False: 0.62e9, True: 2e9}  # Python and its libraries; CUDA's context and NCCL
_CHECKPOINT_FILE = 1 << 30


class Memory(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int  # with the fp32 masters
    activations: int
    scratch: int
    runtime: int


def training_memory(
    model: ModelConfig, train: TrainSection, execution: Execution, workers: int
) -> Memory:
    stage, size = execution.zero_stage, 2 if execution.bf16 else 4
    total, tables = model.parameters, model.table_parameters
    experts = model.layers * model.experts * 3 * model.width * model.mlp_width
    held = total - experts + experts / train.expert_parallel
    owned = total / workers if stage else held
    moments = 2 if train.optimizer == "adamw" else 1 + tables / total
    optimizer = 4 * owned * (moments + (stage > 0))
    gathered = size * (tables + 2 * (total - tables) / model.layers)
    rows = min(execution.micro_batch, math.ceil(train.batch_size / workers))
    tokens = rows * train.sequence_length

    head = 3 * size * model.vocab_size * model.width
    head += (size + 8) * model.vocab_size * min(tokens, logit_rows(model.vocab_size, execution.gpu))
    buckets = 2 * 4 * bucket_elements(total) * (stage > 0)
    # A step takes a flat copy of the gradients, and on a CPU a save holds two files.
    stepping = 4 * owned * (stage in (1, 2))
    saving = 0 if execution.gpu else _saving(size * total, 4 * total * (moments + 1), workers)
    offloaded = execution.gpu and train.offload_optimizer
    parts = (
        size * owned + gathered if stage == 3 else size * held,
        0 if offloaded else 4 * (owned if stage > 1 else held),
        0 if offloaded else optimizer,
        tokens * _activations_per_token(model, train, execution),
        buckets + max(head, 0 if offloaded else stepping, saving),
        _RUNTIME[execution.gpu],
    )
    return Memory(*map(round, parts))


def _saving(weights: float, state: float, workers: int) -> float:
    files = [min(weights, _CHECKPOINT_FILE), min(state, _CHECKPOINT_FILE)]
    return sum(files) if workers == 1 or state > _CHECKPOINT_FILE else max(files)


def _activations_per_token(model: ModelConfig, train: TrainSection, execution: Execution) -> float:
    size = 2 if execution.bf16 else 4
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    experts = model.experts_per_token
    norms = 3 * 2 * model.width + 2 * (queries + keys) * model.qk_norm
    attention = 2 * queries + 2 * keys
    mlp = (4 if model.gated_mlp else 2) * model.mlp_width * (
        experts or 1
    ) + 2 * experts * model.width
    block = size * (norms + attention + mlp)
    mask = 0 if execution.gpu and execution.compile else size * train.sequence_length
    if train.activation_checkpointing:
        return model.layers * size * model.width + 2 * block + mask
    return (model.layers + 1) * block + mask
