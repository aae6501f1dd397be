"""A RayJob for a recipe, on the pods that `plan` says it needs."""

import logging
import math
from collections.abc import Callable
from typing import Any

from tokenmill.errors import UserError
from tokenmill.storage import Location
from tokenmill.training.config import Config, reward_kind
from tokenmill_jobs.kubernetes.shapes import is_readable, shape_of
from tokenmill_jobs.kubernetes.site import Site
from tokenmill_jobs.kubernetes.templates import (
    GIB,
    Manifest,
    PodSize,
    group_named,
    resize,
    worker_group,
    workload,
)
from tokenmill_jobs.kubernetes.writing import as_yaml
from tokenmill_jobs.plan_job import forecast

log = logging.getLogger(__name__)

_CORES_PER_GPU, _MEMORY_PER_GPU = 6, 16 * GIB
_CPU_CORES, _RAY_MEMORY, _HEAD_MEMORY = 4, 4 * GIB, 8 * GIB
_MARGIN = 1.25
_STATE_BYTES = 16  # of a parameter in fp32: its master, gradient and two moments


def job_objects(
    config: Config, name: str, site: Site, like: str | None, gpus_per_node: int, queue: str | None
) -> list[Manifest]:
    recipe = _with_paths(config, site)
    report = _forecast(config, site, like)
    train = recipe.setdefault("train", {})
    train["device"] = "cuda" if site.gpu else "cpu"
    least, most = config.train.workers or (1, 1)
    if site.gpu:
        found = report["gpus"][site.gpu.name]["training"]
        train |= _changes_to_fit(found, site.gpu.name)
        least, most = config.train.workers or [found["workers"]] * 2
        size = _gpu_pod(least, gpus_per_node, report["trained_parameters"])
    else:
        size = PodSize(_CPU_CORES, _MARGIN * report["cpu_worker_bytes"] + _RAY_MEMORY)
    train["workers"] = least if least == most else f"{least}:{most}"
    most = max([most, *(s.train.workers[1] for s in config.stages.values() if s.train.workers)])
    pods = math.ceil(most / (size.gpus or 1))

    objects = workload("job", name, site)
    objects["ConfigMap"]["data"]["recipe.yaml"] = as_yaml(recipe)
    cluster = objects["RayJob"]["spec"]["rayClusterSpec"]
    # The driver scores checkpoints on the head, in fp32 and with a cache as large again.
    scoring = 8 * report["parameters"] if config.eval.files else 0
    resize(cluster["headGroupSpec"], PodSize(2, _HEAD_MEMORY + scoring))
    workers = worker_group(cluster, site, size, pods)
    for_data = [group_named(cluster, "cpu")] if site.gpu and not queue else []
    cluster["workerGroupSpecs"] = [workers, *for_data]
    if queue:  # Kueue admits a fixed size
        objects["RayJob"]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = queue
        del cluster["enableInTreeAutoscaling"], cluster["autoscalerOptions"]
        workers["replicas"] = workers["minReplicas"] = pods
    elif not site.gpu:  # workers share out the cores that they find at the start
        workers["replicas"] = workers["minReplicas"] = least
    return list(objects.values())


def _forecast(config: Config, site: Site, like: str | None) -> dict[str, Any]:
    """Without the shards and tokenizer that only the cluster has, `plan` supposes sizes."""
    if like and not config.model.init:
        raise UserError("--like stands for model.init, and this recipe has none: drop it")
    base = shape_of(config.model.init, like) if config.model.init else None
    if not all(Location.of(s).exists() for s in [config.data.path, *config.data.mix] if s):
        data = config.data.model_copy(update={"path": None, "mix": {}})
        config = config.model_copy(update={"data": data})
    if config.tokenizer.path and not is_readable(config.tokenizer.path):
        tokenizer = config.tokenizer.model_copy(update={"path": None})
        config = config.model_copy(update={"tokenizer": tokenizer})
    return forecast(config, base, [site.gpu.name] if site.gpu else [], request_tokens=2)


def _changes_to_fit(training: dict[str, Any], gpu: str) -> dict[str, Any]:
    if training["fits_as_configured"]:
        return {}
    if not (advice := training["recommended"]):
        raise UserError(
            f"the run does not fit on {training['workers']} of {gpu}: raise train.workers, leave "
            "it out, or choose a larger --gpu"
        )
    changes = " ".join(f"train.{key}={str(value).lower()}" for key, value in advice.items())
    log.warning("To fit on %s, the recipe now has %s", gpu, changes)
    return advice


def _gpu_pod(workers: int, gpus_per_node: int, trained_parameters: int) -> PodSize:
    """Equal pods, as few as may be. Each worker has room for its state, to save or to offload."""
    gpus = math.ceil(workers / math.ceil(workers / gpus_per_node))
    each = _MEMORY_PER_GPU + _STATE_BYTES * trained_parameters / workers
    return PodSize(_CORES_PER_GPU * gpus, each * gpus, gpus)


def _with_paths(config: Config, site: Site) -> dict[str, Any]:
    """The keys that the user gave, with paths as the pods know them."""
    recipe = config.model_dump(mode="json", exclude_unset=True)
    if config.run.dir.startswith(("/", "~")) and not site.keeps(config.run.dir):
        raise UserError(
            f"run.dir: {config.run.dir} would be lost with its pod. Give a relative path, or one "
            f"in {site.storage}"
        )
    paths, models = site.path, site.model
    rewards: dict[str, Callable[[str], str]] = {"scorer": str, "function": paths, "model": models}
    for prefix, part in {"": recipe, **recipe.get("stages", {})}.items():
        data = part.get("data", {})
        if not any(map(data.get, ("inputs", "path", "mix"))):
            key = f"stages.{prefix}.data.inputs" if prefix else "data.inputs"
            data = part["data"] = data | {"inputs": [prefix or "text"]}
            log.warning("With no %s, the job reads %s", key, paths(data["inputs"][0]))
        reward = reward_kind(part.get("train", {}).get("reward") or "")
        for section, key, place in [
            ("run", "dir", paths),
            *(("data", key, paths) for key in ("inputs", "path", "mix", "exclude_overlap")),
            ("eval", "files", paths),
            ("model", "init", models),
            ("tokenizer", "path", models),
            ("train", "reward", rewards[reward]),
        ]:
            match part.get(section, {}).get(key):
                case str(one):
                    part[section][key] = place(one)
                case list(several):
                    part[section][key] = list(map(place, several))
                case dict(weights):
                    part[section][key] = {place(name): share for name, share in weights.items()}
    return recipe
