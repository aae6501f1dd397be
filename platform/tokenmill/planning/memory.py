"""The peak memory of one training worker, part by part."""

import math
from typing import Any, NamedTuple

from tokenmill.model.config import ModelConfig
from tokenmill.training.config import ON_POLICY, LoraSection, TrainSection, reward_kind
from tokenmill.training.execution import Execution, bucket_elements, logit_rows, masks_whole_rows

_RUNTIME = {False: 0.62e9, True: 2e9}  # Python and its libraries; CUDA's context and NCCL
_CHECKPOINT_FILE = 1 << 30


class Job(NamedTuple):
    model: ModelConfig
    train: TrainSection
    lora: LoraSection | None
    tokens: int

    def changed(self, **train: Any) -> "Job":
        return self._replace(train=self.train.model_copy(update=train))

    @property
    def trained_parameters(self) -> int:
        model = self.model
        if not self.lora:
            return model.parameters
        queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
        sides = {"query": queries, "output": queries, "key": keys, "value": keys}
        widths = sum(model.width + sides.get(layer, model.mlp_width) for layer in self.lora.targets)
        return model.layers * self.lora.rank * widths


class Memory(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int  # with the fp32 masters
    activations: int
    scratch: int
    runtime: int


def training_memory(job: Job, execution: Execution, workers: int) -> Memory:
    model, train, stage = job.model, job.train, execution.zero_stage
    size = 2 if execution.bf16 else 4
    total, trained, tables = model.parameters, job.trained_parameters, model.table_parameters
    held = total - model.expert_parameters * (1 - 1 / train.expert_parallel)
    gathered = tables + 2 * (total - tables) / model.layers
    weights = size * (total / workers + gathered if stage == 3 else held)
    owned = trained / workers if stage else min(held, trained)
    moments = 2 if train.optimizer == "adamw" else 1 + tables / total
    answers = 2 if train.objective in ("dpo", "reward") else max(train.group_size, 1)
    rows = min(execution.micro_batch, answers * math.ceil(train.batch_size / workers))
    tokens = rows * train.sequence_length

    # Of these, one at a time: the loss, the flat copy of gradients in a step, and a CPU's save.
    loss = 0 if job.lora else 3 * size * model.vocab_size * model.width
    loss += (size + 8) * model.vocab_size * min(tokens, logit_rows(model.vocab_size, execution.gpu))
    on_device = not (execution.gpu and train.offload_optimizer)
    stepping = 4 * owned * (stage in (1, 2)) * on_device
    saving = 0 if execution.gpu else _saving(size * total, 4 * trained * (moments + 1), workers)
    saving = max(saving - 4 * trained * (stage == 0), 0)  # without ZeRO, gradients are gone by then
    passing = max(loss, stepping, saving)
    if saving and workers > 1:  # as measured, gathering tensors reuses little of what was freed
        passing = max(loss, stepping) + saving
    if train.objective in ON_POLICY:  # the engine, the reference, and a reward model of that size
        passing = max(passing, size * total)
        has_reward_model = reward_kind(train.reward or "") == "model"
        weights += size * total * (bool(train.kl_weight) + has_reward_model)
    parts = (
        weights,
        4 * (owned if stage > 1 else min(held, trained)) * on_device,
        4 * owned * (moments + (stage > 0)) * on_device,
        tokens * _activations_per_token(model, train, execution),
        passing + 2 * 4 * bucket_elements(trained) * (stage > 0),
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
    inner = (4 if model.gated_mlp else 2) * model.mlp_width
    mlp = inner * (experts or 1) + 2 * experts * model.width
    block = size * (norms + attention + mlp)
    length, flex = train.sequence_length, execution.gpu and execution.compile
    mask = size * length * (masks_whole_rows(length, execution.gpu) and not flex)
    if train.activation_checkpointing:
        return model.layers * size * model.width + 2 * block + mask
    return (model.layers + 1) * block + mask
