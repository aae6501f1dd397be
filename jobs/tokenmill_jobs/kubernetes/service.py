"""A RayService for a model, with one replica in each pod of the size that `plan` says it needs."""

from typing import Any

import yaml

from tokenmill.artifacts import fingerprint
from tokenmill.engine.options import CPU_KV_SHARE
from tokenmill.errors import UserError
from tokenmill.model.config import ModelConfig
from tokenmill.planning.forecast import forecast_serving
from tokenmill.planning.gpus import Gpu
from tokenmill_jobs.kubernetes.shapes import shape_of
from tokenmill_jobs.kubernetes.site import Site
from tokenmill_jobs.kubernetes.templates import (
    GIB,
    Manifest,
    PodSize,
    group_named,
    worker_group,
    workload,
)
from tokenmill_jobs.kubernetes.writing import as_yaml
from tokenmill_serve.settings import Scaling

_CORES, _RUNTIME_MEMORY = 4, 4 * GIB
_CPU_REQUESTS = 16


def service_objects(
    model: str,
    name: str,
    site: Site,
    like: str | None,
    gpus_per_node: int,
    replicas: tuple[int, int],
    request_tokens: int,
    quantize: str | None,
    follow: bool,
) -> list[Manifest]:
    shape, model, (least, most) = shape_of(model, like), site.model(model), replicas
    length = min(request_tokens, shape.context)
    size, at_once = _on_gpus(shape, site.gpu, length) if site.gpu else _on_cpu(shape, length)
    if size.gpus > gpus_per_node:
        raise UserError(
            f"a replica needs {size.gpus} GPUs of one node, and --gpus-per-node is "
            f"{gpus_per_node}: choose a larger --gpu"
        )
    engine: dict[str, Any] = (
        {"device": "cuda", "tensor_parallel": size.gpus} if site.gpu else {"device": "cpu"}
    )

    objects = workload("service", name, site)
    spec = objects["RayService"]["spec"]
    served = yaml.safe_load(spec["serveConfigV2"])
    served["applications"][0]["args"] |= {
        "model": model,
        # Named for the model too, or an old promotion would overrule a new manifest.
        "state": site.path(f"services/{name}-{fingerprint(model)[:12]}.json"),
        "follow": follow,
        "scaling": {
            "least": least,
            "most": most,
            "target_requests": min(Scaling.target_requests, at_once),
        },
        "engine": engine | ({"quantize": quantize} if quantize else {}),
        "cpus": size.cores,
    }
    spec["serveConfigV2"] = as_yaml(served)
    cluster = spec["rayClusterConfig"]
    engines = worker_group(cluster, site, size, most + 1)  # one may start while another drains
    cluster["workerGroupSpecs"] = [engines, group_named(cluster, "front")]
    if least == 0:
        del objects["PodDisruptionBudget"]
    else:
        objects["PodDisruptionBudget"]["spec"]["minAvailable"] = max(least - 1, 1)
    return list(objects.values())


def _on_gpus(shape: ModelConfig, gpu: Gpu, length: int) -> tuple[PodSize, int]:
    """A pod, and how many requests it holds at once."""
    if (found := forecast_serving(shape, gpu, length)) is None:
        raise UserError(f"the model does not fit on {gpu.name} in 16 bits: choose a larger --gpu")
    gpus = found["tensor_parallel"]
    memory = 2 * _RUNTIME_MEMORY * gpus + 2 * shape.parameters  # the weights pass through it
    return PodSize(_CORES * gpus, memory, gpus), found["concurrency"]


def _on_cpu(shape: ModelConfig, length: int) -> tuple[PodSize, int]:
    """In fp32."""
    cache = 4 * shape.kv_values_per_token * length * _CPU_REQUESTS
    memory = _RUNTIME_MEMORY + 4 * shape.parameters + cache / CPU_KV_SHARE
    return PodSize(_CORES, memory), _CPU_REQUESTS
