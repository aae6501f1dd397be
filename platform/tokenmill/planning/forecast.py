"""What training and serving a model would take on a kind of GPU."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from tokenmill.engine.options import GPU_KV_SHARE, GPU_WORKSPACE
from tokenmill.model.config import ModelConfig
from tokenmill.planning.gpus import Gpu
from tokenmill.planning.memory import Job, training_memory
from tokenmill.training.execution import Execution, choose_execution, safe_stage
from tokenmill.training.sizing import TOKENS_PER_PARAMETER

# Shares of the rated figures that other trainers and engines have published.
_MFU, _MFU_WITH_EXPERTS, _BANDWIDTH_SHARE = 0.4, 0.3, 0.65
_USABLE = 0.9  # the rest is for fragmentation, and for the estimate's error
_MOST_WORKERS, _MOST_SEQUENCES = 1 << 14, 128


def describe(job: Job) -> dict[str, Any]:
    model, train, workers = job.model, job.train, job.train.workers[0] if job.train.workers else 1
    return {
        "parameters": model.parameters,
        "active_parameters": model.active_parameters,
        "trained_parameters": job.trained_parameters,
        "kv_bytes_per_token": 2 * model.kv_values_per_token,
        "context": model.context,
        "chinchilla_tokens": TOKENS_PER_PARAMETER * model.active_parameters,
        "tokens": job.tokens,
        "steps": train.steps,
        "flops": float(6 * model.active_parameters * job.tokens),
        "cpu_worker_bytes": sum(
            training_memory(job, choose_execution(model, train, False, workers), workers)
        ),
    }


def forecast_training(job: Job, gpu: Gpu) -> dict[str, Any]:
    """On `train.workers`, or else on the fewest GPUs that hold it."""
    model, train = job.model, job.train
    counts = [train.workers[0]] if train.workers else _doublings(1, _MOST_WORKERS)
    fitting = ((n, found) for n in counts if (found := _recommend(job, gpu, n)))
    workers, advice = next(fitting, (counts[0], None))
    advised = job.changed(**advice or {})
    execution, by_stage = _on_gpu(advised, workers), {}
    for stage in range(4):  # stage 0 is safe only in fp32
        variant = dataclasses.replace(
            execution, zero_stage=stage, bf16=execution.bf16 and stage > 0
        )
        by_stage[str(stage)] = sum(training_memory(advised, variant, workers))
    mfu = _MFU_WITH_EXPERTS if model.experts else _MFU
    mfu *= 3 / 4 if advised.train.activation_checkpointing else 1
    rows = math.ceil(train.batch_size / workers)
    busy = train.batch_size / rows  # a step lasts as long as the worker with the most rows
    rate = busy * gpu.flops * mfu / model.flops_per_token(train.sequence_length)
    hours = job.tokens / rate / 3600
    sent = _sent_in_a_step(job, execution, workers, math.ceil(rows / execution.micro_batch))
    return {
        "workers": workers,
        "fits_as_configured": _fits(job, gpu, workers),
        "recommended": advice,
        "memory_bytes": training_memory(advised, execution, workers)._asdict(),
        "memory_bytes_by_stage": by_stage,
        "busy_share": round(busy / workers, 3),
        "link_bytes_per_s": round(sent * train.steps / (3600 * hours)),
        "assumed_mfu": round(mfu, 3),
        "tokens_per_s": round(rate),
        "hours": hours,
        "dollars_per_gpu_hour": gpu.price,
        "dollars": hours * workers * gpu.price,
    }


def _sent_in_a_step(job: Job, execution: Execution, workers: int, passes: int) -> float:
    """By each worker, for ZeRO alone: the rows that travel to experts come on top."""
    split, experts = job.train.expert_parallel, job.model.expert_parameters
    dense = (job.model.parameters - experts) * (1 - 1 / workers)
    weights = dense + experts / split * (1 - split / workers)
    trained = job.trained_parameters * (1 - 1 / workers) if job.lora else weights
    if execution.zero_stage == 3:
        values = passes * (2 * weights + trained)
    else:  # DeepSpeed all-reduces these gradients, which sends each twice
        values = trained * (2 * (passes if execution.zero_stage == 2 else 1) + 1)
    return values * (2 if execution.bf16 else 4)


def forecast_serving(model: ModelConfig, gpu: Gpu, length: int) -> dict[str, Any] | None:
    """For requests of `length` tokens, in 16 bits. None if no split of it fits."""
    per_token, tables = 2 * model.kv_values_per_token, 2 * model.table_parameters
    for gpus in _doublings(1, min(model.kv_heads, 8)):
        weights = 2 * model.parameters + (gpus - 1) * tables
        kv_tokens = int(GPU_KV_SHARE * (gpus * (gpu.memory - GPU_WORKSPACE) - weights) / per_token)
        if (users := min(kv_tokens // length, _MOST_SEQUENCES)) > 0:
            return {
                "tensor_parallel": gpus,
                "request_tokens": length,
                "kv_tokens": kv_tokens,
                "concurrency": users,
                "tokens_per_s_alone": round(gpus / _step_seconds(model, gpu, 1, length)),
                "tokens_per_s_in_all": round(
                    gpus * users / _step_seconds(model, gpu, users, length)
                ),
            }
    return None


def _step_seconds(model: ModelConfig, gpu: Gpu, users: int, length: int) -> float:
    """A step reads the weights that some token needs, and each request's cache, half full."""
    weights = float(model.active_matmul_parameters)
    if idle := model.parameters - model.active_parameters:
        weights += idle * (1 - (1 - model.experts_per_token / model.experts) ** (users - 1))
    read = 2 * (weights + users * length / 2 * model.kv_values_per_token)
    arithmetic = 2 * users * model.active_matmul_parameters
    return max(read / (_BANDWIDTH_SHARE * gpu.bandwidth), arithmetic / (_MFU * gpu.flops))


def _recommend(job: Job, gpu: Gpu, workers: int) -> dict[str, Any] | None:
    """Keys of `train`. Stage 2 sends no more than stage 1, and recomputing costs most of all."""
    usual = _on_gpu(job.changed(micro_batch=None), workers).micro_batch
    most_rows = min(usual, math.ceil(job.train.batch_size / workers))
    stages = (2, 3) if job.train.expert_parallel == 1 else (2,)
    for recompute, stage, rows in itertools.product((False, True), stages, _halvings(most_rows)):
        advice = {"zero_stage": stage, "micro_batch": rows, "activation_checkpointing": recompute}
        if _fits(job.changed(**advice), gpu, workers):
            return advice
    return None


def _fits(job: Job, gpu: Gpu, workers: int) -> bool:
    return sum(training_memory(job, _on_gpu(job, workers), workers)) <= _USABLE * gpu.memory


def _on_gpu(job: Job, workers: int) -> Execution:
    stage, _ = safe_stage(job.train, job.train.precision != "fp32")
    return choose_execution(job.model, job.changed(zero_stage=stage).train, True, workers)


def _doublings(least: int, most: int) -> list[int]:
    return [least << power for power in range((most // least).bit_length())]


def _halvings(most: int) -> Iterator[int]:
    return (most >> power for power in range(most.bit_length()))
